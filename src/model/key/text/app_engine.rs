//! App Engine's URL-safe keys, which NDB and the Cloud console still use.

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use prost::Message;

use crate::pb;
use crate::pb::key::path_element::IdType;
use crate::wire::key::{Id, RawKey};
use crate::wire::partition::Partition;

#[derive(Message)]
pub(super) struct Reference {
    /// The project, perhaps behind a location prefix such as `s~`.
    #[prost(string, tag = "13")]
    app: String,
    #[prost(message, required, tag = "14")]
    path: ReferencePath,
    #[prost(string, tag = "20")]
    namespace: String,
    #[prost(string, tag = "23")]
    database: String,
}

#[derive(Message)]
struct ReferencePath {
    #[prost(group, repeated, tag = "1")]
    elements: Vec<ReferenceElement>,
}

#[derive(Message)]
struct ReferenceElement {
    #[prost(string, tag = "2")]
    kind: String,
    #[prost(int64, optional, tag = "3")]
    id: Option<i64>,
    #[prost(string, optional, tag = "4")]
    name: Option<String>,
}

impl Reference {
    pub fn into_key(self) -> Option<pb::Key> {
        let project = self.app.split_once('~').map_or(&*self.app, |(_, project)| project);
        if project.is_empty() {
            return None;
        }
        let partition = pb::PartitionId {
            project_id: project.to_owned(),
            database_id: self.database,
            namespace_id: self.namespace,
        };
        let path = self.path.elements.into_iter().map(|ReferenceElement { kind, id, name }| {
            let id_type = id.map(IdType::Id).xor(name.map(IdType::Name));
            pb::key::PathElement { kind, id_type }
        });
        Some(pb::Key { partition_id: Some(partition), path: path.collect() })
    }
}

pub(crate) fn encode(key: &RawKey, partition: &Partition, location_prefix: &str) -> String {
    let elements = key.elements().map(|element| {
        let (id, name) = match element.id {
            Id::Number(id) => (Some(id), None),
            Id::Name(name) => (None, Some(name.to_owned())),
        };
        ReferenceElement { kind: element.kind.to_owned(), id, name }
    });
    let reference = Reference {
        app: [location_prefix, &partition.project].concat(),
        path: ReferencePath { elements: elements.collect() },
        namespace: partition.namespace.clone(),
        database: partition.database.clone(),
    };
    URL_SAFE_NO_PAD.encode(reference.encode_to_vec())
}
