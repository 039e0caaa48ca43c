use typed_datastore::{Datastore, Entity, ErrorKind, Key, Page, PageToken, Result, Stored};

#[derive(Entity, Debug)]
struct User {
    #[datastore(unique(ignore_case))]
    email: String,
}

#[derive(Entity, Debug)]
struct Task {
    #[datastore(index)]
    owner: Key<User>,
    #[datastore(index)]
    priority: i64,
    title: String,
}

/// Returns `None` if the address is taken.
async fn sign_up(db: &Datastore, email: &str) -> Result<Option<Key<User>>> {
    match db.create(User { email: email.into() }).await {
        Ok(user) => Ok(Some(user.key().clone())),
        Err(error) if error.kind() == ErrorKind::AlreadyExists => Ok(None),
        Err(error) => Err(error),
    }
}

async fn add_task(db: &Datastore, owner: &Key<User>, priority: i64, title: &str) -> Result<()> {
    db.create(Task { owner: owner.clone(), priority, title: title.into() }).await?;
    Ok(())
}

/// One page of a user's tasks, most urgent first.
async fn list_tasks(
    db: &Datastore,
    owner: &Key<User>,
    token: Option<&str>,
) -> Result<Page<Stored<Task>>> {
    let token: Option<PageToken> = token.map(str::parse).transpose()?;
    let f = Task::fields();
    let query = db.query::<Task>().filter(f.owner().eq(owner)).order(f.priority().desc());
    query.page(2, token.as_ref()).await
}

#[tokio::main]
async fn main() -> Result<()> {
    let db = Datastore::in_memory();
    let ada = sign_up(&db, "ada@example.com").await?.expect("the address is free");
    for (priority, title) in [(1, "Buy milk"), (3, "Pay the rent"), (2, "Call Grace")] {
        add_task(&db, &ada, priority, title).await?;
    }

    let user = db.get_by(User::fields().email(), "ada@example.com").await?.expect("she signed up");
    let mut token = None;
    loop {
        let page = list_tasks(&db, user.key(), token.as_deref()).await?;
        for task in &page.items {
            println!("{} {}", task.priority, task.title);
        }
        let Some(next) = page.next else { return Ok(()) };
        token = Some(next.to_string());
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use typed_datastore::{Indexes, memory::Engine};

    /// An empty database that has only the composite indexes in `index.yaml`.
    fn database() -> Result<Datastore> {
        let engine = Engine::new();
        engine.require_indexes(Indexes::from_yaml(include_str!("../index.yaml"))?);
        Ok(engine.datastore())
    }

    #[tokio::test]
    async fn an_address_has_one_user() -> Result<()> {
        let db = database()?;
        assert!(sign_up(&db, "ada@example.com").await?.is_some());
        assert!(sign_up(&db, "ADA@example.com").await?.is_none());
        Ok(())
    }

    #[tokio::test]
    async fn the_most_urgent_task_comes_first() -> Result<()> {
        let db = database()?;
        let ada = sign_up(&db, "ada@example.com").await?.unwrap();
        add_task(&db, &ada, 1, "Buy milk").await?;
        add_task(&db, &ada, 3, "Pay the rent").await?;
        assert_eq!(list_tasks(&db, &ada, None).await?.items[0].title, "Pay the rent");
        Ok(())
    }
}
