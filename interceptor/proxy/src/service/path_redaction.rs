//! Removes the values of `path` fields from a path that is logged. Such a value is a placeholder,
//! or else a real credential that the sandbox has sent.

use http::Method;

use crate::base::host::Host;
use crate::policy::{AuthField, PathField, PathTemplate, Service, ServiceKind};

/// The `path` fields of a policy, with their hosts. The port and the scheme are ignored, because a
/// request that is refused for those has the same credential.
pub(super) struct PathRedactor(Vec<(Host, PathTemplate)>);

impl PathRedactor {
    pub fn new(services: &[Service]) -> Self {
        let mut templates = Vec::new();
        for service in services {
            let ServiceKind::Http(settings) = &service.kind else {
                continue;
            };
            for field in &settings.inject {
                if let AuthField::Path(template) = field {
                    let hosts = settings.hosts.iter();
                    templates.extend(hosts.map(|it| (it.host.clone(), template.clone())));
                }
            }
        }
        Self(templates)
    }

    /// Returns `raw_path` with `{token}` for each value, or `None` if it has none. For a path that
    /// is ambiguous, it returns the template.
    pub fn redact(&self, method: &Method, host: &Host, raw_path: &str) -> Option<String> {
        let mut ranges = Vec::new();
        for (_, template) in self.0.iter().filter(|(other, _)| other == host) {
            match template.locate_field(method, host, raw_path) {
                PathField::Absent => {}
                PathField::At(range) => ranges.push(range),
                PathField::Ambiguous => return Some(template.to_string()),
            }
        }
        ranges.sort_by_key(|range| range.start);
        let (mut redacted, mut end) = (String::new(), 0);
        for range in &ranges {
            if let Some(preceding) = raw_path.get(end..range.start) {
                redacted.extend([preceding, PathTemplate::MARKER]);
            }
            end = end.max(range.end);
        }
        (!ranges.is_empty()).then(|| redacted + &raw_path[end..])
    }
}
