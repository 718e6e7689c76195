//! Opening the pool on whatever earlier daemons left, and closing it.

use std::{
    cell::{Cell, RefCell},
    fs::{self, DirBuilder, Permissions},
    io,
    os::unix::fs::{DirBuilderExt, PermissionsExt},
    rc::Rc,
    sync::Arc,
    time::Duration,
};

use nix::sys::socket::Shutdown;
use tokio::{
    net::UnixListener,
    sync::Notify,
    task::{spawn_blocking, spawn_local},
    time::{Instant, sleep, timeout_at},
};

use super::{
    Keepers, Pool,
    links::shut,
    table::{Death, Keeper, Link, Run, Table},
};
use crate::{
    keeper::{
        KeeperError, Owner, Zygote,
        home::{Home, KeeperId},
        journal::Journal,
        protocol::Charter,
        survey::{Found, boot_id, choose, survey},
    },
    model::Settings,
    platform::isolation::{Intent, Site},
};

/// The longest that `open` waits for sweeps and for keepers without journals, and each step of `close`.
const PATIENCE: Duration = Duration::from_secs(3);

impl Keepers {
    /// The caller holds the state directory's lock. With `search`, keepers are also looked for in
    /// `/proc`, in case their journals are gone.
    pub async fn open(
        zygote: Zygote,
        settings: &Settings,
        search: bool,
        owner: Rc<dyn Owner>,
    ) -> Result<Self, KeeperError> {
        let home = Home::new(&settings.state_dir);
        let journals = home.journals();
        let made = DirBuilder::new().recursive(true).mode(0o700).create(&journals);
        made.map_err(KeeperError::io(format!("create {}", journals.display())))?;
        let epoch = home.begin_epoch().map_err(KeeperError::io("count this start"))?;
        let found = survey(settings, &home, search)?;
        let listener = listen(&home).map_err(KeeperError::io("listen for keepers"))?;
        let random = getrandom::u64().map_err(|error| io::Error::other(error.to_string()));
        // Halved, so that counting up from it never wraps.
        let first = KeeperId(random.map_err(KeeperError::io("draw an id"))? / 2);
        let (boot, choice) = (boot_id()?, choose(settings, &home, Intent::Use)?);
        let charter = Charter {
            keeper: first,
            home,
            boot,
            site: choice.site.clone(),
            max_processes: settings.max_processes,
            log_size: settings.log_size,
            rlimits: zygote.rlimits.clone(),
        };
        let pool = Rc::new(Pool {
            charter,
            epoch,
            site: Arc::new(choice.site.clone()),
            choice,
            owner,
            table: RefCell::new(Table::new(zygote, first)),
            serving: Cell::new(false),
            chores: Notify::new(),
            deaths: Notify::new(),
            progress: Notify::new(),
            turnstile: Default::default(),
        });
        {
            let table = &mut *pool.table.borrow_mut();
            found.into_iter().for_each(|(id, found)| pool.take_over(table, id, found));
            pool.keep_one_warm(table);
            let tasks = [
                spawn_local(Rc::clone(&pool).accept(listener)),
                spawn_local(Rc::clone(&pool).keep_up()),
                spawn_local(Rc::clone(&pool).bury_dead()),
            ];
            table.tasks.extend(tasks.map(|task| task.abort_handle()));
        }
        // Until then, a run that is not in the table might yet have started.
        pool.until(|keeper| match keeper.link {
            Link::Dialling => !keeper.unseen,
            Link::Dead(_) => !keeper.unseen && keeper.live == 0,
            _ => true,
        })
        .await;
        pool.table.borrow_mut().changes.clear();
        pool.serving.set(true);
        Ok(Self(pool))
    }

    /// Delivers all orders, and sees out the zygote and the keepers in which nothing runs. The owner
    /// is not called again.
    pub async fn close(&self) {
        let pool = &self.0;
        pool.serving.set(false);
        {
            let table = &mut *pool.table.borrow_mut();
            table.keepers.keys().copied().collect::<Vec<_>>().into_iter().for_each(|id| pool.flush(table, id));
        }
        pool.until(|keeper| keeper.outbox.is_empty()).await;
        pool.table.borrow_mut().closing = true;
        _ = pool.charter.home.with_socket(|path| fs::remove_file(path));
        for keeper in pool.table.borrow().keepers.values() {
            if let Link::Open(socket) = &keeper.link {
                // Our half alone: a keeper still carries out the starts that it has been sent.
                shut(socket, Shutdown::Write);
            }
        }
        pool.until(|keeper| match keeper.link {
            Link::Dialling => keeper.live > 0,
            Link::Swept => true,
            _ => false,
        })
        .await;
        let spent = {
            let table = &mut *pool.table.borrow_mut();
            table.tasks.drain(..).for_each(|task| task.abort());
            for id in table.keepers.keys().copied().collect::<Vec<_>>() {
                // From here on, no keeper may start a run that the next daemon has not seen in its journal.
                if let Link::Open(socket) = &table.keeper(id).link {
                    shut(socket, Shutdown::Both);
                }
                if table.keeper(id).takes_orders() {
                    table.retire(id, Link::Dismissed);
                }
            }
            _ = table.zygote.child.kill();
            pool.take_spent_journals(table)
        };
        let site = Arc::clone(&pool.site);
        _ = spawn_blocking(move || {
            spent.iter().for_each(|path| Journal::delete(path));
            site.cgroups().inspect(|cgroups| cgroups.remove_root());
        })
        .await;
        let deadline = Instant::now() + PATIENCE;
        while matches!(pool.table.borrow_mut().zygote.child.try_wait(), Ok(None)) && Instant::now() < deadline {
            sleep(Duration::from_millis(1)).await;
        }
    }
}

fn listen(home: &Home) -> io::Result<UnixListener> {
    home.with_socket(|path| {
        _ = fs::remove_file(path);
        let listener = UnixListener::bind(path)?;
        fs::set_permissions(path, Permissions::from_mode(0o600)).map(|()| listener)
    })
}

impl Pool {
    /// Most keepers are at our own site, and one copy serves for all of them.
    pub(super) fn share(&self, site: Site) -> Arc<Site> {
        if site == *self.site { Arc::clone(&self.site) } else { Arc::new(site) }
    }

    fn take_over(self: &Rc<Self>, table: &mut Table, id: KeeperId, Found { contents, alive, remains }: Found) {
        let keeper = Keeper::new(Link::Dialling, alive, self.share(remains.site.clone()), true);
        table.keepers.insert(id, Keeper { unseen: contents.is_none(), ..keeper });
        let rebooted = contents.as_ref().is_some_and(|contents| contents.header.boot != self.charter.boot);
        for (run, recorded) in contents.into_iter().flat_map(|contents| contents.runs) {
            table.learn(run, Run::recorded(id, recorded));
        }
        match alive {
            Some(identity) => {
                table.reinstate(id);
                spawn_local(Rc::clone(self).await_keeper(id, identity));
            }
            // Its journal is read again: it may have recorded an exit and left since the first reading.
            None => self.mourn(table, id, Death { rebooted, ..Death::default() }),
        }
    }

    /// Waits, for a bounded time, until every keeper is `ready`.
    async fn until(&self, ready: impl Fn(&Keeper) -> bool) {
        let deadline = Instant::now() + PATIENCE;
        while !self.table.borrow().keepers.values().all(&ready) {
            if timeout_at(deadline, self.progress.notified()).await.is_err() {
                return;
            }
        }
    }
}
