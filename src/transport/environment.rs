//! What the environment says of the project and the emulator, read as Google's clients read it.

use std::fs::read_to_string;
use std::path::PathBuf;
use std::time::Duration;

use super::credentials::{CredentialsFile, gcloud_folder};
use crate::error::{Error, Result};

/// Go, Java and Node read the first, and Python the second. The others serve all of Google Cloud.
const PROJECT_VARIABLES: [&str; 4] =
    ["DATASTORE_PROJECT_ID", "DATASTORE_DATASET", "GOOGLE_CLOUD_PROJECT", "GCLOUD_PROJECT"];

const METADATA_TIMEOUT: Duration = Duration::from_secs(10);

pub(crate) fn emulator_host() -> Option<String> {
    variable("DATASTORE_EMULATOR_HOST")
}

pub(crate) async fn find_project() -> Result<String> {
    if let Some(project) = PROJECT_VARIABLES.into_iter().find_map(variable) {
        return Ok(project);
    }
    if emulator_host().is_some() {
        return Err(Error::config("an emulator needs a project too: set DATASTORE_PROJECT_ID"));
    }
    let of_credentials = CredentialsFile::read()?.and_then(|file| file.project_id);
    if let Some(project) = of_credentials.or_else(gcloud_project) {
        return Ok(project);
    }
    metadata_project().await.ok_or_else(|| {
        Error::config(
            "no project was found in the environment, the credentials, gcloud's configuration or \
             a metadata server: set GOOGLE_CLOUD_PROJECT",
        )
    })
}

/// An empty one counts as unset.
fn variable(name: &str) -> Option<String> {
    let value = std::env::var_os(name).filter(|value| !value.is_empty())?;
    Some(value.to_string_lossy().into())
}

/// What `gcloud config set project` has set.
fn gcloud_project() -> Option<String> {
    if let Some(project) = variable("CLOUDSDK_CORE_PROJECT") {
        return Some(project);
    }
    let folder = variable("CLOUDSDK_CONFIG").map(PathBuf::from).or_else(gcloud_folder)?;
    let active = variable("CLOUDSDK_ACTIVE_CONFIG_NAME")
        .or_else(|| read_to_string(folder.join("active_config")).ok());
    let name = active.as_deref().map_or("default", str::trim);
    let settings = read_to_string(folder.join(format!("configurations/config_{name}"))).ok()?;
    let from_core = settings.lines().skip_while(|line| line.trim() != "[core]").skip(1);
    let core = from_core.take_while(|line| !line.starts_with('['));
    let (_, project) = core
        .filter_map(|line| line.split_once('='))
        .find(|(setting, _)| setting.trim() == "project")?;
    Some(project.trim().to_owned())
}

async fn metadata_project() -> Option<String> {
    const FLAVOR: &str = "metadata-flavor";
    let host = variable("GCE_METADATA_HOST").unwrap_or_else(|| "metadata.google.internal".into());
    let client = reqwest::Client::builder()
        .no_proxy()
        .redirect(reqwest::redirect::Policy::none())
        .tls_certs_only([])
        .timeout(METADATA_TIMEOUT);
    let url = format!("http://{host}/computeMetadata/v1/project/project-id");
    let reply = client.build().ok()?.get(url).header(FLAVOR, "Google").send().await.ok()?;
    // Some networks answer for any host name.
    if !reply.status().is_success() || reply.headers().get(FLAVOR)? != "Google" {
        return None;
    }
    reply.text().await.ok()
}
