//! Asks the service what time it is.

use std::time::SystemTime;

use super::Datastore;
use crate::error::{Error, Result};
use crate::rpc::request::LookupMask;
use crate::rpc::session::View;
use crate::wire::key::{Element, Id, RawKey};
use crate::wire::time::Micros;

impl Datastore {
    /// The time by the service's clock, for the price of one read.
    ///
    /// Google's legacy emulator does not tell, so there it fails.
    pub async fn service_time(&self) -> Result<SystemTime> {
        let call = self.call("service_time", "");
        let time = async {
            self.check_open()?;
            // Any key will do, and a random one is never a hot spot.
            let id = Id::Name(&uuid::Uuid::new_v4().to_string());
            let key = RawKey::new(None, Element { kind: "TypedDatastoreClock", id });
            let keys = vec![(&**self.partition(), &key)];
            let service = &self.shared.service;
            let found = service
                .lookup_direct(keys, LookupMask::Whole, &View::Latest, &call.context())
                .await?;
            found
                .read_time
                .and_then(Micros::to_system)
                .ok_or_else(|| Error::config("this backend does not say what time it is"))
        };
        call.end(time.await)
    }
}
