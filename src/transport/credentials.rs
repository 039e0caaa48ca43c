//! Where a client's credentials come from.

use std::io::ErrorKind::NotFound;
use std::path::PathBuf;
use std::sync::Arc;

use google_cloud_auth::build_errors::Error as BuildError;
use google_cloud_auth::credentials::{Builder, Credentials};
use serde::Deserialize;

use super::tls::tls_config;
use crate::error::{Error, ErrorKind, Result};

#[derive(Clone)]
pub(crate) enum CredentialsSource {
    ApplicationDefault,
    Given(Arc<dyn Fn() -> Result<Credentials, BuildError> + Send + Sync>),
}

impl CredentialsSource {
    /// A `BuildError` is never passed on. It can quote the file, or a key that was pasted in place
    /// of its path.
    pub(super) fn build(&self) -> Result<Credentials> {
        match self {
            Self::ApplicationDefault => application_default(),
            Self::Given(build) => build().map_err(|_| {
                let message = "the credentials cannot be built; their builder gives its own error";
                Error::new(ErrorKind::Unauthenticated, message)
            }),
        }
    }
}

fn application_default() -> Result<Credentials> {
    // A key signs its own tokens. The other kinds fetch theirs with a client that needs the
    // platform's certificates whatever our own roots are, and one of them panics without.
    if CredentialsFile::read()?.is_none_or(|file| file.kind != "service_account") {
        tls_config(&[])?;
    }
    // No scope is asked for, since a user's login allows only those that it was made with.
    Builder::default().build().map_err(|_| bad_file("is not valid"))
}

/// What is no secret in the file of application default credentials.
#[derive(Deserialize)]
pub(super) struct CredentialsFile {
    #[serde(rename = "type")]
    kind: String,
    pub project_id: Option<String>,
}

impl CredentialsFile {
    /// `None` if there is no file, so that the credentials are the metadata server's.
    pub fn read() -> Result<Option<Self>> {
        let named = std::env::var_os("GOOGLE_APPLICATION_CREDENTIALS").map(PathBuf::from);
        let usual = || Some(gcloud_folder()?.join("application_default_credentials.json"));
        match named.clone().or_else(usual).map(std::fs::read) {
            None => Ok(None),
            Some(Err(error)) if error.kind() == NotFound && named.is_none() => Ok(None),
            Some(Err(_)) => Err(bad_file("cannot be read")),
            Some(Ok(json)) => {
                serde_json::from_slice(&json).map(Some).map_err(|_| bad_file("is not valid"))
            }
        }
    }
}

/// Where `gcloud` keeps its files, unless it is told otherwise.
pub(super) fn gcloud_folder() -> Option<PathBuf> {
    let (root, folder) =
        if cfg!(windows) { ("APPDATA", "gcloud") } else { ("HOME", ".config/gcloud") };
    Some(PathBuf::from(std::env::var_os(root)?).join(folder))
}

fn bad_file(fault: &str) -> Error {
    let message = format!(
        "the file of application default credentials {fault}: point \
         GOOGLE_APPLICATION_CREDENTIALS at a credentials file, or run \
         `gcloud auth application-default login`"
    );
    Error::new(ErrorKind::Unauthenticated, message)
}
