image:
  # `cargo xtask dist` builds this image. Import it on each node, or push it to your registry.
  repository: interceptor.local/interceptor
  # The default is the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent
  pullSecrets: []

# The namespaces in which the agent may read all Secrets. A policy that uses only a broker needs none.
secretNamespaces: []
# The namespaces whose Services a policy in any namespace may allow.
sharedNamespaces: []
clusterDomain: cluster.local

# [service.NAME] tables with a broker's token. A tenant selects one by its name.
brokerServices: {}
# A Secret in the release's namespace, mounted at /etc/broker for a broker's auth_file.
brokerAuthSecret: ""
# The [upstream] and [limits] tables of every sandbox. Any tenant may allow the hosts in `upstream`.
upstream: {}
limits: {}
# PEM certificates that the engine trusts beside the public roots.
caCertificates: ""

containerd:
  config: /etc/containerd/config.toml
  # Runs on the node if the runtime handler has changed. Running containers are not affected.
  restartCommand: [systemctl, restart, containerd]

metrics:
  # /metrics and /health on the node's address, with no authentication. 0 disables them.
  port: 9464

# More options for `interceptor serve`.
engineOptions: []
# How long a replaced agent may finish its open connections.
terminationGracePeriodSeconds: 1800
resources:
  requests: {cpu: 100m, memory: 128Mi}
# These select the nodes of both the agent and the protected pods.
nodeSelector:
  kubernetes.io/os: linux
tolerations: []
