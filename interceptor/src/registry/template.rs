//! Templates: a sandbox's CA and placeholders, stored for workloads that are restored from a
//! snapshot. Each is one file, which is read when it is used.

use std::fs;
use std::io::ErrorKind;
use std::path::PathBuf;

use anyhow::{Context, Result, anyhow, ensure};
use interceptor_proxy::policy::Policy;
use serde::{Deserialize, Serialize};
use zeroize::Zeroizing;

use super::Registry;
use super::error::{ApiError, ErrorCode, WithCode};
use super::id::SandboxId;
use super::record::Record;
use super::spec::SandboxSpec;
use super::state_directory::ensure_directory;
use super::types::{DeletedTemplates, NewTemplate, Template, Templates};
use crate::atomic_file::{self, WriteOptions};
use crate::supervisor::SandboxTemplate;

const VERSION: u32 = 1;
const EXTENSION: &str = "json";
/// Constant, so that the next write removes the file of a killed engine.
const TEMP_FILE_NAME: &str = ".new";

/// The content of a template's file. It holds the CA's key.
#[derive(Serialize, Deserialize)]
struct StoredTemplate {
    version: u32,
    description: Template,
    content: SandboxTemplate,
}

impl Registry {
    /// Stores the CA and the placeholders of a live sandbox as the template `name`.
    pub fn save_template(
        &self,
        name: SandboxId,
        request: NewTemplate,
    ) -> Result<Template, ApiError> {
        // The lock keeps the sandbox from being bound, and other calls from writing.
        let table = self.table.lock();
        let live = table.require_live(&request.sandbox)?;
        let template = StoredTemplate {
            version: VERSION,
            description: Template {
                name: name.clone(),
                sandbox: request.sandbox,
                unbound: live.spec.unbound,
                subject: live.spec.identity.subject.clone(),
            },
            content: live.sandbox.export_template(),
        };
        if let Some(existing) = self.read_template(&name).with_code(ErrorCode::Internal)? {
            let (old, new) = (&existing.description, &template.description);
            if !existing.content.has_same_authority(&template.content)
                || (&old.sandbox, old.unbound, &old.subject)
                    != (&new.sandbox, new.unbound, &new.subject)
            {
                return Err(ErrorCode::Conflict.with_message(format!(
                    "template {name} exists with a different sandbox or subject; delete it first, \
                     or use another name"
                )));
            }
        }
        self.write_template(&template)
            .with_context(|| format!("cannot save the template {name}"))
            .with_code(ErrorCode::Internal)?;
        Ok(template.description)
    }

    /// Returns every template that can be read, and logs the others.
    pub fn list_templates(&self) -> Result<Templates, ApiError> {
        let entries = match fs::read_dir(self.state_directory.templates_dir()) {
            Err(error) if error.kind() == ErrorKind::NotFound => None,
            entries => Some(entries.with_code(ErrorCode::Internal)?),
        };
        let mut templates = Vec::new();
        for entry in entries.into_iter().flatten() {
            let path = entry.with_code(ErrorCode::Internal)?.path();
            let name = path.file_stem().and_then(|it| it.to_str()?.parse().ok());
            match name.map(|name| self.read_template(&name)) {
                Some(Ok(template)) => templates.extend(template.map(|it| it.description)),
                Some(Err(error)) => tracing::warn!("{error:#}"),
                None => {}
            }
        }
        templates.sort_by(|left, right| left.name.cmp(&right.name));
        Ok(Templates { templates })
    }

    /// Deletes the template `name`. Its clones are not affected.
    pub fn delete_template(&self, name: SandboxId) -> Result<DeletedTemplates, ApiError> {
        let path = self.get_template_path(&name);
        let deleted = Vec::from_iter(path.exists().then_some(name));
        if !deleted.is_empty() {
            Record::remove(&path, self.durability).with_code(ErrorCode::Internal)?;
        }
        Ok(DeletedTemplates { deleted })
    }

    /// Returns the template that `spec` names, if any. Fails unless a sandbox with `spec` and
    /// `policy` may be its clone.
    pub(super) fn load_template_for(
        &self,
        spec: &SandboxSpec,
        policy: &Policy,
    ) -> Result<Option<SandboxTemplate>, ApiError> {
        let Some(name) = &spec.template else {
            return Ok(None);
        };
        let Some(template) = self.read_template(name).with_code(ErrorCode::Internal)? else {
            return Err(ErrorCode::NotFound.with_message(format!(
                "there is no template {name}; see `interceptor template list`"
            )));
        };
        let Template {
            unbound, subject, ..
        } = &template.description;
        // The snapshot of a sandbox that had credentials may hold its subject's data.
        if !unbound && (spec.unbound || spec.identity.subject != *subject) {
            return Err(ErrorCode::Conflict.with_message(format!(
                "template {name} was saved from a sandbox that had credentials, so a clone must \
                 have the same subject; for other subjects, save a template from an --unbound \
                 sandbox"
            )));
        }
        (template.content.check_policy(policy))
            .with_context(|| format!("the policy conflicts with the template {name}"))
            .with_code(ErrorCode::Conflict)?;
        Ok(Some(template.content))
    }

    fn get_template_path(&self, name: &SandboxId) -> PathBuf {
        (self.state_directory.templates_dir()).join(format!("{name}.{EXTENSION}"))
    }

    fn read_template(&self, name: &SandboxId) -> Result<Option<StoredTemplate>> {
        let path = self.get_template_path(name);
        let read = || {
            let bytes = match fs::read(&path) {
                Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
                bytes => Zeroizing::new(bytes?),
            };
            // The parser's own message can quote the CA's key.
            let template: StoredTemplate = serde_json::from_slice(&bytes)
                .map_err(|error| anyhow!("it is damaged near byte {}", error.column()))?;
            let version = template.version;
            ensure!(
                version == VERSION,
                "it has version {version}, and this engine reads version {VERSION}"
            );
            Ok(Some(template))
        };
        read().with_context(|| format!("cannot read {}", path.display()))
    }

    fn write_template(&self, template: &StoredTemplate) -> Result<()> {
        ensure_directory(&self.state_directory.templates_dir(), 0o700)?;
        let bytes = Zeroizing::new(serde_json::to_vec(template)?);
        let options = WriteOptions {
            temp_name: Some(TEMP_FILE_NAME.as_ref()),
            is_durable: !self.state_directory.is_in_memory(),
            ..WriteOptions::default()
        };
        let path = self.get_template_path(&template.description.name);
        Ok(atomic_file::replace(&path, &bytes, options)?)
    }
}
