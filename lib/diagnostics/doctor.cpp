#include "diagnostics/doctor.hpp"

#include "aio/channel.hpp"
#include "aio/location.hpp"
#include "aio/paths.hpp"
#include "base/failure.hpp"
#include "diagnostics/bucket.hpp"
#include "dscheckpoint/limits.hpp"
#include "dscheckpoint/save.hpp"
#include "store/file/workspace.hpp"

namespace dscheckpoint::diagnostics {
namespace {

using Verdict = Finding::Verdict;

class Examination {
public:
  explicit Examination(IoOptions options) : options_(std::move(options)) {}

  // `trial` returns what to say if all is well. It has a context of its own, whose first fallback
  // is said instead. Returns false if it failed.
  bool attempt(std::string check, const std::function<std::string(aio::Context&)>& trial) {
    aio::Context context(options_);
    context.report({"doctor", 0, 0});
    Finding finding{std::move(check)};
    try {
      finding.detail = trial(context);
      const std::vector<std::string> fallbacks = context.statistics().fallbacks;
      if (!fallbacks.empty()) finding = {finding.check, Verdict::fallback, fallbacks.front()};
    } catch (const Error& error) {
      if (error.kind() == ErrorKind::interrupted) throw;
      finding = {finding.check, Verdict::failed, error.fault().cause, error.fault()};
    }
    findings_.push_back(std::move(finding));
    return findings_.back().verdict != Verdict::failed;
  }

  std::vector<Finding> take() { return std::move(findings_); }

private:
  IoOptions options_;
  std::vector<Finding> findings_;
};

std::string try_space(aio::Context& context, const aio::Path& folder, std::uint64_t needed_bytes) {
  aio::VolumeStatus volume;
  aio::check(context.os().volume_status(folder, volume), folder);
  if (volume.free_bytes < needed_bytes) {
    throw Error(Fault{.kind = ErrorKind::io,
                      .cause = text("{} free, and {} needed", human_size(volume.free_bytes),
                                    human_size(needed_bytes)),
                      .path = to_utf8(folder),
                      .advice = "Free some space. To overwrite, there must be room for both"});
  }
  if (volume.in_memory) {
    context.note_fallback(text("{} free, but in memory: nothing here survives a restart",
                               human_size(volume.free_bytes)));
  }
  return text("{} free", human_size(volume.free_bytes));
}

std::string try_backend(aio::Context& context) {
  context.make_queue(1);
  return std::string(to_string(context.statistics().backend));
}

std::string try_memory_lock(aio::Context& context) {
  const std::size_t block_bytes = context.options().block_size_bytes;
  const auto staffing = context.staffing(UINT32_MAX, block_bytes);
  aio::Buffer pool(block_bytes * staffing.workers * staffing.depth);
  if (const int refusal = pool.lock(); refusal != 0) {
    context.note_fallback(text("{} cannot be locked ({}); buffers stay unlocked",
                               human_size(pool.size()), aio::code_text(refusal)));
  }
  return text("{} can be locked", human_size(pool.size()));
}

void try_file(Examination& examination, const aio::Path& path) {
  const bool created = examination.attempt("direct I/O", [&](aio::Context& context) {
    aio::File file(context, path, aio::Access::create, aio::Caching::direct);
    // Some file systems refuse direct I/O only at the first transfer.
    file.write(0, aio::Buffer(limits::page_bytes).bytes());
    return file.direct() ? "the page cache is bypassed" : "switched off";
  });
  if (!created) return;
  examination.attempt("preallocation", [&](aio::Context& context) {
    aio::File(context, path, aio::Access::update).reserve(2 * limits::page_bytes, true);
    return "space is reserved before it is written";
  });
  examination.attempt("alignment", [&](aio::Context& context) {
    aio::File file(context, path, aio::Access::update, aio::Caching::direct);
    const aio::Buffer page(limits::page_bytes);
    file.write(page.size(), page.bytes());
    file.read(page.size(), page.bytes());
    file.close();
    return "4096-byte transfers work";
  });
  examination.attempt("locks", [&](aio::Context& context) {
    const aio::Status locked = aio::File(context, path, aio::Access::update).try_lock();
    if (!locked.ok()) {
      context.note_fallback(text("{}; the files of a killed save will stay", aio::reason(locked)));
    }
    return "a killed save can be told from a running one";
  });
  examination.attempt("links", [&](aio::Context& context) {
    const aio::Status linked = context.os().link(path, path.parent_path() / "link");
    if (!linked.ok()) {
      context.note_fallback(
          text("{}; incremental saves will write everything", aio::reason(linked)));
    }
    return "incremental saves can share shards";
  });
  examination.attempt("rename", [&](aio::Context& context) {
    aio::rename_checked(context, path, path.parent_path() / "renamed", false);
    aio::sync_directory(context, path.parent_path());
    return "a commit is atomic, exclusive and durable";
  });
}

std::string try_save(const aio::Context& context, const aio::Path& path) {
  const std::vector<std::uint8_t> bytes(std::size_t{1} << 20, 1);
  Contents contents;
  contents.add("trial", DType::u8, {bytes.size()}, bytes);
  save(contents, path, {.io = context.options(), .verify = true, .compression = Compression::none});
  return "a small checkpoint was saved and read back";
}

// In a bucket, a sealed file gets its path by a copy, which needs a request of its own kind.
std::string try_sealed_file(const aio::Context& context, const aio::Path& path) {
  Contents contents;
  constexpr std::string_view name = "trial";
  contents.files.push_back(
      {.path = std::string(name), .data = {name.data(), name.size()}, .sealed = true});
  amending([&] { save(contents, path, {.io = context.options(), .overwrite = true}); },
           [](Fault& fault) {
             fault.advice =
                 "A save with sealed files needs a server and credentials that allow CopyObject";
           });
  return "an object can be copied to a sealed file's path";
}

std::vector<Finding> examine_bucket(const store::Place& url, const IoOptions& options) {
  Examination examination(options);
  const store::Place trial = trial_place(url);
  const bool reached = examination.attempt("access", [&](aio::Context& context) {
    static_cast<void>(store::open(context, url)->presence());
    return "the bucket can be listed";
  });
  store::ServerHabits habits;
  const bool begun = reached && examination.attempt("conditions", [&](aio::Context& context) {
    const auto commits = store::commits(context, trial);
    commits->begin({}, false);
    habits = commits->habits();
    return text("a commit is atomic and exclusive{}{}", habits.conditions.empty() ? "" : "; ",
                habits.conditions);
  });
  if (!habits.uploads.empty()) {
    examination.attempt("uploads", [&](aio::Context& context) {
      if (!habits.checks_uploads) context.note_fallback(habits.uploads);
      return habits.uploads;
    });
  }
  const auto save = [&](aio::Context& context) { return try_save(context, trial); };
  if (begun && examination.attempt("save", save)) {
    examination.attempt("copy",
                        [&](aio::Context& context) { return try_sealed_file(context, trial); });
    examination.attempt("delete", [&](aio::Context& context) {
      store::commits(context, trial)->delete_checkpoint();
      return "old checkpoints can be removed";
    });
  }
  return examination.take();
}

} // namespace

std::string_view to_string(Verdict verdict) {
  if (verdict == Verdict::ok) return "ok";
  return verdict == Verdict::fallback ? "fallback" : "failed";
}

std::vector<Finding> examine(const std::filesystem::path& folder, std::uint64_t needed_bytes,
                             const IoOptions& options) {
  if (!store::Place(folder).is_local()) return examine_bucket(store::locate(folder), options);
  aio::Context lasting(options);
  aio::Path home = aio::locate(lasting, folder);
  while (!aio::status_if_present(lasting, home) && home != aio::parent_directory(home)) {
    home = aio::parent_directory(home);
  }
  Examination examination(lasting.options());
  examination.attempt("backend", try_backend);
  examination.attempt("memory lock", try_memory_lock);
  examination.attempt(
      "space", [&](aio::Context& context) { return try_space(context, home, needed_bytes); });
  std::optional<store::Workspace> workspace;
  examination.attempt("folder", [&](aio::Context& /*context*/) {
    workspace.emplace(lasting, home);
    return text("{} is writable", to_utf8(home));
  });
  if (workspace) {
    try_file(examination, workspace->path() / "trial");
    examination.attempt("save", [&](aio::Context& context) {
      return try_save(context, workspace->path() / "checkpoint");
    });
  }
  return examination.take();
}

} // namespace dscheckpoint::diagnostics
