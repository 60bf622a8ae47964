//! Prints the results of `doctor`'s checks.

use anyhow::Result;

pub struct Report {
    pub is_healthy: bool,
}

impl Report {
    /// Prints and records the `result` of one check. Returns its value if it passed.
    pub fn record_check<T>(&mut self, description: &str, result: Result<T>) -> Option<T> {
        match &result {
            Ok(_) => println!("ok    {description}"),
            Err(error) => println!("FAIL  {description}\n      {error:#}"),
        }
        self.is_healthy &= result.is_ok();
        result.ok()
    }

    /// Prints the `error` of an optional feature, which leaves the host healthy.
    pub fn record_warning(&self, description: &str, error: &anyhow::Error) {
        println!("warn  {description}\n      {error:#}");
    }

    /// Like `record_check`, but appends troubleshooting advice to a failure.
    pub fn record_enforcement_check(&mut self, description: &str, result: Result<()>) {
        const REMEDY: &str = "look for another eBPF program (`bpftool cgroup tree`) or a security \
                           module that interferes, and set net.ipv4.tcp_syncookies below 2";
        self.record_check(
            description,
            result.map_err(|error| anyhow::anyhow!("{error:#}: {REMEDY}")),
        );
    }
}
