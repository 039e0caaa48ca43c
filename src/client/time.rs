//! Asks the service what time it is.

use std::time::SystemTime;

use super::Datastore;
use crate::error::{Error, Result};
use crate::pb;
use crate::rpc::reply;
use crate::rpc::session::View;
use crate::traffic::Cost;
use crate::transport::Rpc;
use crate::wire::key::{Element, Id, RawKey};
use crate::wire::protobuf::Put;
use crate::wire::time::Micros;

impl Datastore {
    /// The time by the service's clock, for the price of one read.
    ///
    /// Google's legacy emulator does not tell, so there it fails.
    pub async fn service_time(&self) -> Result<SystemTime> {
        let (call, service) = (self.call("service_time", ""), &self.shared.service);
        let time = async {
            self.require_readable()?;
            // Any key will do, and a random one is never a hot spot.
            let id = Id::Name(&uuid::Uuid::new_v4().to_string());
            let key = RawKey::new(None, Element { kind: "TypedDatastoreClock", id });
            let mut request = service.request(0);
            request.put_bytes(3, &key.encode(self.partition()));
            let reply =
                service.read(Rpc::Lookup, request, &View::Latest, &call.errand(false)).await;
            let pb::LookupResponse { read_time, .. } = reply::decode(reply?)?;
            call.scope.meters.charge(Cost::of_reads(1));
            read_time
                .and_then(|time| Micros::from_pb(time).to_system())
                .ok_or_else(|| Error::config("this backend does not say what time it is"))
        };
        call.end(time.await)
    }
}
