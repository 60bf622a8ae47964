//! Internal stages with the locations that Snowflake uses on each cloud, and a store for them.

use std::collections::HashMap;
use std::sync::Mutex;

use http::Method;
use serde_json::{Value, json};

use crate::{MockServer, TestEnv, text};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cloud {
    Aws,
    Azure,
    Google,
}

impl Cloud {
    /// The hosts that drivers derive from [`Self::describe_stage`], for the account `ab12`.
    pub const HOSTS: [&str; 5] = [
        "sfc-prod3-ds1-7-customer-stage.s3.amazonaws.com",
        "sfc-prod3-ds1-7-customer-stage.s3.us-west-2.amazonaws.com",
        "ab12sfcb1stg.blob.core.windows.net",
        "storage.googleapis.com",
        "gcpuscentral1-ab12-stage.storage.googleapis.com",
    ];

    /// Returns the `stageInfo` of the internal stage `stage_number` of the account `account_id`.
    pub fn describe_stage(self, account_id: &str, stage_number: usize) -> Value {
        let id = format!("547e65a7-0000-4000-8000-{stage_number:012}");
        match self {
            Self::Aws => json!({
                "locationType": "S3",
                "location": format!("sfc-prod3-ds1-7-customer-stage/{account_id}-s/stages/{id}/"),
                "region": "us-west-2",
                "endPoint": null,
                "useS3RegionalUrl": false,
                "isClientSideEncrypted": true,
                "creds": {"AWS_KEY_ID": "stage-key-id", "AWS_SECRET_KEY": "stage-secret-key",
                          "AWS_TOKEN": "stage-session-token"},
            }),
            Self::Azure => json!({
                "locationType": "AZURE",
                "location": format!("stageszz{id}/"),
                "region": "eastus2",
                "storageAccount": format!("{account_id}sfcb1stg"),
                "endPoint": "blob.core.windows.net",
                "isClientSideEncrypted": true,
                "creds": {"AZURE_SAS_TOKEN": "?sv=2020-08-04&sr=c&sp=rwl&sig=c3RhZ2Utc2lnbmF0dXJl"},
            }),
            Self::Google => json!({
                "locationType": "GCS",
                "location": format!("gcpuscentral1-{account_id}-stage/stages/{id}/"),
                "region": "US-CENTRAL1",
                "endPoint": null,
                "isClientSideEncrypted": true,
                "creds": {"GCS_ACCESS_TOKEN": "ya29.downscoped-stage-token"},
            }),
        }
    }
}

/// Starts a mock object store that saves bodies and metadata headers. It validates no credential.
pub fn start_object_store(env: &TestEnv, hosts: &[&str]) -> MockServer {
    let objects = Mutex::new(HashMap::new());
    MockServer::tls(env, hosts).respond_with(move |request| {
        let mut objects = objects.lock().unwrap();
        if request.method == Method::PUT {
            objects.insert(request.path().to_owned(), request);
            return text(200, "");
        }
        let Some(object) = objects.get(request.path()) else {
            return text(404, "");
        };
        let mut response = text(200, object.body.clone());
        let metadata = object
            .headers
            .iter()
            .filter(|(name, _)| name.as_str().contains("-meta-"));
        response
            .headers_mut()
            .extend(metadata.map(|(name, value)| (name.clone(), value.clone())));
        response
    })
}
