// What NFS and SMB clients do with names. tests/network runs the real ones.
#include "aio/forwarding_os.hpp"
#include "aio/smb_names.hpp"
#include "faults/scenarios.hpp"
#include "support/catch.hpp"

#include <algorithm>
#include <atomic>
#include <cerrno>
#include <fstream>
#include <future>

namespace dscheckpoint::testing {
namespace {

namespace fs = std::filesystem;

std::shared_ptr<aio::Os> as_smb(std::shared_ptr<aio::Os> os) {
  return aio::with_smb_names(std::move(os), [](const Path& /*path*/) { return true; });
}

Ending save_generation(unsigned generation, const Path& path, const std::shared_ptr<aio::Os>& os,
                       bool overwrite) {
  return attempt([&] {
    return save(model(generation).contents(), path, small_save(small_io(os), overwrite)).statistics;
  });
}

// Gives the first listing of each rendezvous folder for ever.
class FrozenListings final : public aio::ForwardingOs {
public:
  FrozenListings() : ForwardingOs(watch_real_os()) {}

  aio::Status list(const Path& directory, std::vector<std::string>& names) override {
    const aio::Status status = ForwardingOs::list(directory, names);
    if (!status.ok() || directory.string().find(".meeting") == std::string::npos) return status;
    const std::lock_guard lock(mutex_);
    names = listings_.try_emplace(directory, names).first->second;
    return status;
  }

private:
  std::mutex mutex_;
  std::map<Path, std::vector<std::string>> listings_;
};

TEST_CASE("ranks save although their listings never show each other's notes", "[mounts]") {
  const Workspace workspace;
  const auto save_as = [&](std::uint32_t rank) {
    SaveOptions options = small_save(small_io(std::make_shared<FrozenListings>()), false);
    options.group = std::make_shared<Group>(rank, 2, "job", std::chrono::seconds(4));
    return attempt([&] {
      const Contents contents = rank == 0 ? Contents{} : model(1).contents();
      return save(contents, workspace.root(), options).statistics;
    });
  };
  auto other = std::async(std::launch::async, save_as, 1);
  for (const Ending& ending : {save_as(0), other.get()}) {
    INFO(ending.describe());
    CHECK(ending.succeeded());
  }
}

TEST_CASE("on SMB a first save loses to one that commits just before it", "[mounts]") {
  const Workspace workspace;
  // The client has found the name free, and the server replaces whatever has come since.
  class LateCheck final : public aio::ForwardingOs {
  public:
    using ForwardingOs::ForwardingOs;
    aio::Status rename(const Path& from, const Path& to, bool /*replace*/) override {
      return ForwardingOs::rename(from, to, true);
    }
  };
  std::optional<Ending> rival;
  const auto os = watch_real_os([&](const Event& event) {
    const bool commits = event.call == Call::rename || event.call == Call::link;
    if (commits && event.path.filename() == "manifest.json" && !rival) {
      rival = save_generation(1, workspace.root(), watch_real_os(), false);
    }
    return Fate{};
  });
  const Ending own =
      save_generation(2, workspace.root(), as_smb(std::make_shared<LateCheck>(os)), false);
  CHECK(rival.value().succeeded());
  CHECK(own.error.value().kind() == ErrorKind::exists);
  CHECK(generation_at(workspace.root(), small_io(os)) == 1);
}

TEST_CASE("on SMB an overwrite that fails or is killed at any change of a name loses nothing",
          "[mounts]") {
  const Workspace workspace;
  const bool killed = GENERATE(false, true);
  const auto next_client = as_smb(watch_real_os());
  unsigned times_aside = 0;
  for (unsigned failing = 0;; ++failing) {
    workspace.reset({});
    REQUIRE(save_generation(1, workspace.root(), next_client, false).succeeded());
    std::atomic<unsigned> changes = 0;
    std::atomic<bool> replaced = false;
    const auto os = watch_real_os([&](const Event& event) {
      if (event.call == Call::rename) replaced = true;
      if (event.call != Call::rename_exclusive && event.call != Call::remove) return Fate{};
      const unsigned number = changes++;
      return number == failing || (killed && number > failing) ? Fate::fail(EIO) : Fate{};
    });
    const Ending ending = save_generation(2, workspace.root(), as_smb(os), true);
    INFO(failing << ": " << ending.describe());
    CHECK_FALSE(replaced); // for which the client would delete a file that is open
    CHECK(generation_at(workspace.root(), small_io(next_client)) == (ending.succeeded() ? 2 : 1));
    times_aside += fs::exists(workspace.root() / "manifest.json") ? 0 : 1;

    CHECK_FALSE(save_generation(1, workspace.root(), next_client, false).succeeded());
    CHECK(save_generation(1, workspace.root(), next_client, true).succeeded());
    CHECK(generation_at(workspace.root(), small_io(watch_real_os())) == 1);
    CHECK(listing(workspace.tree()).find(aio::aside_suffix) == std::string::npos);
    if (changes <= failing) break;
  }
  CHECK(times_aside == (killed ? 1 : 0));
}

TEST_CASE("on SMB an overwrite succeeds although another client gets in its way", "[mounts]") {
  const Workspace workspace;
  const Path manifest = workspace.root() / "manifest.json";
  REQUIRE(save_generation(1, workspace.root(), watch_real_os(), false).succeeded());
  const bool at_marker = GENERATE(false, true);
  std::atomic<bool> is_hindered = false;
  const auto os = watch_real_os([&](const Event& event) {
    const bool is_target = at_marker
                               ? event.call == Call::create && event.path.extension() == ".tmp"
                               : event.call == Call::rename_exclusive && event.path == manifest;
    if (!is_target || is_hindered.exchange(true)) return Fate{};
    // The marker is created all the same. The rival's manifest has been moved aside again.
    return Fate{aio::Status{aio::Cause::exists, EEXIST}, at_marker};
  });
  const Ending ending = save_generation(2, workspace.root(), as_smb(os), true);
  INFO(ending.describe());
  CHECK((is_hindered && ending.succeeded()));
  CHECK(generation_at(workspace.root(), small_io(watch_real_os())) == 2);
  CHECK(listing(workspace.tree()).find(".tmp") == std::string::npos);
}

TEST_CASE("on SMB the next save removes a replaced manifest that was busy", "[mounts]") {
  const Workspace workspace;
  const auto busy = as_smb(watch_real_os([&](const Event& event) {
    const bool is_target =
        event.call == Call::remove && event.path.filename().string().starts_with(".smb");
    return is_target ? Fate::fail(aio::Cause::transient, EBUSY) : Fate{};
  }));
  for (const unsigned generation : {1U, 2U}) {
    REQUIRE(save_generation(generation, workspace.root(), busy, true).succeeded());
  }
  const auto has_litter = [&] {
    return std::ranges::any_of(workspace.tree(),
                               [](const auto& file) { return file.first.starts_with(".smb"); });
  };
  REQUIRE(has_litter());
  const Path users = workspace.root() / (".smb" + std::string(32, '0'));
  std::ofstream(users) << "mine";
  CHECK(save_generation(1, workspace.root(), as_smb(watch_real_os()), true).succeeded());
  CHECK(fs::remove(users));
  CHECK_FALSE(has_litter());
}

// As on NFS: there is no exclusive rename, and a file that is removed while it is locked stays.
class Placeholders final : public aio::ForwardingOs {
public:
  Placeholders() : ForwardingOs(aio::native_os()) {}

  aio::Status rename(const Path& from, const Path& to, bool replace) override {
    return replace ? ForwardingOs::rename(from, to, true) : aio::status_of(EINVAL, "rename");
  }

  aio::Status remove(const Path& path) override {
    aio::Handle handle = -1;
    aio::Status unused;
    if (!open(path, aio::Access::read, false, handle, unused).ok())
      return ForwardingOs::remove(path);
    const bool is_locked = !test_lock(handle).ok();
    static_cast<void>(close(handle));
    return is_locked ? rename(path, path.parent_path() / name, true) : ForwardingOs::remove(path);
  }

  static constexpr const char* name = ".nfs000000000000002a00000001";
};

TEST_CASE("a save on NFS makes no placeholder, and another's does not keep a step", "[mounts]") {
  const Workspace workspace;
  const IoOptions io = small_io(std::make_shared<Placeholders>());
  Manager manager(workspace.root(), {.retention = {.keep_last = 1}, .save = {.io = io}});
  manager.save(1, model(1).contents());
  const Path placeholder = manager.path_of(1) / Placeholders::name;
  CHECK_FALSE(fs::exists(placeholder));

  std::ofstream(placeholder) << "what a lost client had open";
  manager.save(2, model(2).contents());
  CHECK_FALSE(fs::exists(manager.path_of(1)));

  std::ofstream(manager.path_of(2) / ".nfs-notes") << "a user's file";
  manager.save(1, model(1).contents());
  CHECK(fs::exists(manager.path_of(2) / ".nfs-notes"));
}

TEST_CASE("an overwrite clears old shards although a stat meets a stale handle", "[mounts]") {
  const Workspace workspace;
  REQUIRE(save_generation(1, workspace.root(), watch_real_os(), false).succeeded());
  std::atomic<unsigned> looks = 0;
  const auto os = watch_real_os([&](const Event& event) {
    const bool on_shard = event.call == Call::path_status && event.path.extension() == ".shard";
    return on_shard && looks++ % 2 == 0 ? Fate{aio::status_of(ESTALE, "stat"), false} : Fate{};
  });
  const Ending ending = save_generation(2, workspace.root(), os, true);
  CHECK(ending.succeeded());
  CHECK(ending.statistics.warnings.empty());
  CHECK(looks > 0);
}

TEST_CASE("a save whose marker was fenced does not commit by a link to its handle", "[mounts]") {
  class FencedLink final : public aio::ForwardingOs {
  public:
    FencedLink() : ForwardingOs(std::make_shared<Placeholders>()) {}
    aio::Status link(const Path& from, const Path& to) override {
      const Path dead = Path(from).replace_extension(".dead");
      fs::rename(from, dead);
      return ForwardingOs::link(dead, to);
    }
  };
  const Workspace workspace;
  const Ending ending = save_generation(1, workspace.root(), std::make_shared<FencedLink>(), false);
  CHECK(ending.describe().find("marker is gone") != std::string::npos);
  CHECK_FALSE(fs::exists(workspace.root() / "manifest.json"));
}

} // namespace
} // namespace dscheckpoint::testing
