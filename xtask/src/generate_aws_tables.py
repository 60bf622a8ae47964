"""Writes the tables in interceptor/presets/aws from botocore's service models.

Run it from the repository's root, with the Python of the `boto3` entry in tests/programs.txt.
"""

import re
from collections.abc import Iterator
from importlib import import_module
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

OUTPUT_DIRECTORY = Path("interceptor/presets/aws")
SAMPLE_REGION = "eu-west-1"
# Their requests name buckets and endpoints that the policy's `buckets` can't be checked against.
EXCLUDED_SERVICES = {"s3control", "s3outposts", "apigatewaymanagementapi"}
# An output member with such a name is a credential, whatever the action.
SECRET_MEMBER = re.compile(
    r"secretaccesskey|secretkey|sessiontoken|(authorization|auth|refresh|bearer|cli|web)token"
    r"|(source|destination|workload)?accesstoken|webidentitytoken|dbpassword|passworddata"
    r"|privatekey(base64)?|keymaterial|servicecredentialsecret|base32stringseed"
    r"|authorizedurl|embedurl",
    re.IGNORECASE,
)
# Actions whose output has such a member, but not as a credential for the caller.
HARMLESS_ACTION = re.compile(
    r"cognito-idp:.*|glue:(Get|BatchGet)Jobs?|iot:.*TopicRuleDestinations?|appmonetization:.*"
    r"|appmesh:.*|sagemaker:Describe.*|.*:(Delete|List).*"
)
# Actions that return or set a credential under another name.
OTHER_ACTION = re.compile(
    r"apigateway:(Create|Get)ApiKeys?|appsync:(Create|List|Update)ApiKeys?"
    r"|bedrock-agentcore:GetResourceApiKey|credentialbroker:GetApiKey"
    r"|codebuild:StartSandboxConnection|codecatalyst:(CreateAccessToken|StartDevEnvironmentSession)"
    r"|cognito-identity:GetOpenIdToken.*|cognito-idp:Admin(InitiateAuth|RespondToAuthChallenge)"
    r"|ec2-instance-connect:Send.*|ecs:ExecuteCommand"
    r"|elasticmapreduce:Get(ClusterSessionCredentials|.*PresignedURL)"
    r"|emr-containers:GetManagedEndpointSessionCredentials|gamelift:GetInstanceAccess"
    r"|iam:((Create|Update)LoginProfile|Upload(SSHPublicKey|SigningCertificate))"
    r"|license-manager:CreateToken"
    r"|lightsail:(CreateContainerServiceRegistryLogin|GetRelationalDatabaseMasterUserPassword)"
    r"|mediapackage:Rotate.*Credentials|redshift.*:GetIdentityCenterAuthToken"
    r"|sagemaker:StartSession|ssm:(StartSession|ResumeSession|CreateActivation)"
    r"|appstream:Create.*StreamingURL|grafana:CreateWorkspace(ApiKey|ServiceAccountToken)"
    r"|ivschat:CreateChatToken|sagemaker:CreatePartnerAppPresignedUrl"
    r"|sso-oauth:RegisterClient|workmail:AssumeImpersonationRole"
)
SEALABLE_ACTION = re.compile(r"Assume.*|Get.*(Credentials.*|Token)")


def list_members(shapes: dict[str, Any], name: str, visited: set[str]) -> Iterator[str]:
    """Yields the names of the text members of the shape `name`, at any depth."""
    if name in visited:
        return
    visited.add(name)
    shape = shapes[name]
    elements = {key: shape[key] for key in ("member", "value") if key in shape}
    for member, target in shape.get("members", elements).items():
        if shapes[target["shape"]]["type"] in ("string", "blob"):
            yield member.lower()
        yield from list_members(shapes, target["shape"], visited)


def list_actions(model: dict[str, Any], signing_name: str) -> Iterator[str]:
    """Yields the row of each action of `model` that returns a credential."""
    protocol = model["metadata"]["protocol"]
    for action, operation in model["operations"].items():
        output = operation.get("output")
        members = set(list_members(model["shapes"], output["shape"], set())) if output else set()
        label = f"{signing_name}:{action}"
        has_secret = any(SECRET_MEMBER.fullmatch(member) for member in members)
        if not (
            (has_secret and not HARMLESS_ACTION.fullmatch(label)) or OTHER_ACTION.fullmatch(label)
        ):
            continue
        is_sealable = (
            {"accesskeyid", "sessiontoken"} <= members
            and SEALABLE_ACTION.fullmatch(action)
            and "cbor" not in protocol
        )
        row = f"{signing_name} {action} {'seal' if is_sealable else 'deny'}"
        if protocol.startswith("rest"):
            path = re.sub(r"\{[^}]*\}", "*", operation["http"]["requestUri"].split("?")[0])
            row += f" {operation['http']['method']} {path}"
        yield row


def main() -> None:
    loader = import_module("botocore.loaders").create_loader()
    provider_type = import_module("botocore.endpoint_provider").EndpointProvider
    resolution_error = import_module("botocore.exceptions").EndpointResolutionError
    partitions = loader.load_data("partitions")
    services, actions = [], set[str]()
    for name in loader.list_available_services("service-2"):
        if name in EXCLUDED_SERVICES:
            continue
        model = loader.load_service_model(name, "service-2")
        metadata = model["metadata"]
        provider = provider_type(loader.load_service_model(name, "endpoint-rule-set-1"), partitions)
        try:
            endpoint = provider.resolve_endpoint(Region=SAMPLE_REGION, ServiceType="ACM")
        except resolution_error:
            print(f"skipped {name}: its endpoint depends on the request")
            continue
        scheme = endpoint.properties.get("authSchemes", [{}])[-1]
        signing_name = scheme.get("signingName") or metadata.get("signingName")
        signing_name = signing_name or metadata["endpointPrefix"]
        host = urlsplit(endpoint.url).hostname.replace(SAMPLE_REGION, "{region}")
        if not host.endswith((".amazonaws.com", ".api.aws")):
            continue
        region = "-" if "{region}" in host else scheme.get("signingRegion", "us-east-1")
        operations = model["operations"].values()
        prefixes = {operation.get("endpoint", {}).get("hostPrefix", "") for operation in operations}
        hosts = [prefix + host for prefix in sorted(prefixes | {""}) if "{" not in prefix]
        protocol = metadata["protocol"]
        services.append(f"{name} {signing_name} {protocol} {region} {' '.join(hosts)}")
        if name != "s3":
            actions.update(list_actions(model, signing_name))
    header = f"# Generated by xtask/src/{Path(__file__).name}.\n# "
    for file_name, columns, rows in [
        (
            "services.txt",
            "name, signing name, protocol, region of a global endpoint, hosts",
            services,
        ),
        (
            "actions.txt",
            "signing name, action, seal or deny, REST method and path",
            sorted(actions),
        ),
    ]:
        (OUTPUT_DIRECTORY / file_name).write_text("\n".join([header + columns, *rows, ""]))


if __name__ == "__main__":
    main()
