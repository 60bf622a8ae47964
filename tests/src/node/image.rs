//! A container image that is built from the host's files, since a node reaches no registry.

use std::path::PathBuf;

use super::Node;
use crate::{CommandExt, programs};

const BUILD_SCRIPT: &str = r#"
mkdir -p root/bin root/etc && mkdir -m 1777 root/tmp
cp "$BUSYBOX" /usr/bin/curl root/bin
for applet in $("$BUSYBOX" --list); do [ -e "root/bin/$applet" ] || ln -s busybox "root/bin/$applet"; done
ldd /usr/bin/curl | grep -o '/[^ ]*' | xargs cp --parents --dereference --target-directory root
tar --create --file layer.tar -C root .
digest=$(sha256sum < layer.tar | cut -c -64)
cat > config.json << END
{"os": "linux", "architecture": "$(dpkg --print-architecture)",
 "config": {"Env": ["PATH=/bin"], "Cmd": ["sh", "-c", "trap exit TERM; sleep 3600 & wait"]},
 "rootfs": {"type": "layers", "diff_ids": ["sha256:$digest"]}}
END
echo '[{"Config": "config.json", "Layers": ["layer.tar"], "RepoTags": ["'"$IMAGE"'"]}]' > manifest.json
tar --create --file image.tar manifest.json config.json layer.tar
"#;

impl Node<'_> {
    /// The name of an image that has BusyBox and curl. Its default command waits for SIGTERM.
    pub const CLIENT_IMAGE: &'static str = "test.invalid/client:1";

    /// Builds [`Self::CLIENT_IMAGE`], and returns the path of its archive.
    pub(super) fn build_client_image(&self) -> PathBuf {
        let directory = self.env.create_unprivileged_dir("client-image");
        (self.env.command("sh").args(["-ec", BUILD_SCRIPT]))
            .env("BUSYBOX", programs::dir("node-tools").join("bin/busybox"))
            .env("IMAGE", Self::CLIENT_IMAGE)
            .current_dir(&directory)
            .assert_success();
        directory.join("image.tar")
    }
}
