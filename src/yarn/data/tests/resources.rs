use std::{io::Write, os::unix::fs::MetadataExt, time::SystemTime};

use super::*;
use crate::{
    files::{Files, Placement},
    model::{self, AllocationId},
    yarn::{
        data::resources::file_specs,
        proto::{LocalResource, NamedResource, ResourceType, Url, Visibility},
    },
};

impl Bench {
    /// A zip of three entries that all may read.
    fn source(&self, name: &str) -> PathBuf {
        let path = self.root.path().join("sources").join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        let mut jar = zip::ZipWriter::new(fs::File::create(&path).unwrap());
        for entry in ["lib/a.jar", "classes/B.class", "other/lib/c"] {
            jar.start_file(entry, zip::write::SimpleFileOptions::default()).unwrap();
            jar.write_all(entry.as_bytes()).unwrap();
        }
        jar.finish().unwrap();
        path
    }

    /// Localizes for the container with this number, and gives its work directory.
    fn localize(&self, number: i64, resources: &[NamedResource]) -> Result<PathBuf, String> {
        self.localize_for(ContainerId { number, ..container() }, resources)
    }

    fn localize_for(&self, id: ContainerId, resources: &[NamedResource]) -> Result<PathBuf, String> {
        let places = self.data.dirs().prepare(USER, id).unwrap();
        let placement = Placement {
            user: workload().into(),
            application: model::ApplicationId(1),
            allocation: AllocationId(2),
            container: None,
            directory: places.work.clone(),
            files: file_specs(USER, &places, resources).map_err(|error| error.to_string())?,
        };
        let settings = model::Settings { state_dir: self.root.path().join(id.to_string()), ..Default::default() };
        let placed = self.runtime.block_on(Files::open(&settings).unwrap().place(placement, drop));
        placed.map(|()| places.work).map_err(|error| error.to_string())
    }
}

fn resource(name: &str, source: &Path, kind: ResourceType, visibility: Visibility) -> NamedResource {
    let modified = source.metadata().unwrap().modified().unwrap().duration_since(SystemTime::UNIX_EPOCH).unwrap();
    let resource = LocalResource {
        url: Some(Url { scheme: Some("file".into()), file: source.display().to_string(), ..Url::default() }),
        timestamp: modified.as_millis() as i64,
        kind: Some(kind as i32),
        visibility: Some(visibility as i32),
        pattern: Some("(?:classes/|lib/).*".into()),
        size: 0,
    };
    NamedResource { name: name.into(), resource }
}

#[test]
fn each_type_is_unpacked_by_its_suffix_and_linked_read_only() {
    let bench = Bench::new(&[]);
    let (jar, plain) = (bench.source("job.JAR"), bench.source("data.bin"));
    let resources = [
        resource("deep/file", &jar, ResourceType::File, Visibility::Public),
        resource("archive", &jar, ResourceType::Archive, Visibility::Private),
        resource("pattern", &jar, ResourceType::Pattern, Visibility::Application),
        resource("no-suffix", &plain, ResourceType::Archive, Visibility::Application),
        resource("libs/*", jar.parent().unwrap(), ResourceType::File, Visibility::Application),
    ];
    let work = bench.localize(1, &resources).unwrap();
    let mode = |path: &str| work.join(path).metadata().ok().map(|metadata| metadata.mode() & 0o777);
    assert_eq!(mode("deep/file"), Some(0o555));
    for file in ["archive/other/lib/c", "pattern/lib/a.jar", "pattern/job.JAR", "no-suffix", "job.JAR", "data.bin"] {
        assert_eq!(mode(file), Some(0o500), "{file}");
    }
    assert_eq!((mode("pattern/other"), mode("libs")), (None, None));

    // The next container needs the source no more.
    fs::remove_dir_all(jar.parent().unwrap()).unwrap();
    let next = bench.localize(2, &resources).unwrap();
    assert_eq!(next.join("archive").read_link().unwrap(), work.join("archive").read_link().unwrap());
}

#[test]
fn a_shared_copy_serves_other_applications_and_is_evicted_only_once_none_is_left() {
    let bench = Bench::new(&[
        ("yarn.nodemanager.localizer.cache.target-size-mb", "0"),
        ("yarn.nodemanager.localizer.cache.cleanup.interval-ms", "1"),
    ]);
    let (both, one) = (bench.source("both.zip"), bench.source("one.zip"));
    let resources = [("both", &both), ("one", &one)]
        .map(|(name, path)| resource(name, path, ResourceType::Archive, Visibility::Private));
    let second: ContainerId = CONTAINER.replace("0012", "0013").parse().unwrap();
    let first_work = bench.localize_for(container(), &resources).unwrap();
    let [both_copy, one_copy] = ["both", "one"].map(|name| first_work.join(name).canonicalize().unwrap());
    fs::remove_file(both).unwrap();
    let second_work = bench.localize_for(second, &resources[..1]).unwrap();

    bench.data.dirs().remove_application(USER, container().application()).unwrap();
    wait_until("the unused copy is evicted", || !one_copy.exists());
    assert_eq!(fs::read_to_string(second_work.join("both/lib/a.jar")).unwrap(), "lib/a.jar");
    bench.data.dirs().remove_application(USER, second.application()).unwrap();
    wait_until("the other is evicted", || !both_copy.exists());
}

#[test]
fn a_source_that_changed_is_not_public_or_is_on_another_file_system_is_refused() {
    let bench = Bench::new(&[]);
    let source = bench.source("job.jar");
    let mut stale = resource("a", &source, ResourceType::File, Visibility::Private);
    stale.resource.timestamp -= 1;
    assert!(bench.localize(1, &[stale.clone()]).unwrap_err().contains("has changed since"));

    stale.resource.url.as_mut().unwrap().scheme = Some("s3a".into());
    assert!(bench.localize(2, &[stale]).unwrap_err().contains("`s3a:`"));

    let escaping = resource("../a", &source, ResourceType::File, Visibility::Private);
    assert!(bench.localize(3, &[escaping]).unwrap_err().contains("leads out of the work directory"));

    fs::set_permissions(&source, fs::Permissions::from_mode(0o640)).unwrap();
    let closed = resource("a", &source, ResourceType::File, Visibility::Public);
    assert!(bench.localize(4, &[closed]).unwrap_err().contains("marked PUBLIC"));
}
