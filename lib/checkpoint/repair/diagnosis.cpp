#include "checkpoint/repair/diagnosis.hpp"

#include "base/failure.hpp"
#include "checkpoint/repair/manifest_backup.hpp"
#include "checkpoint/repair/mending_plan.hpp"
#include "format/names.hpp"
#include "format/sealed.hpp"

#include <algorithm>

namespace dscheckpoint {
namespace checkpoint {
namespace {

// Without parity, a repair can only give a file its size back, as when it has grown or was empty.
// So for any other fault there is no need to read the damaged shards again.
bool may_be_mended(const Manifest& manifest, const Verification& verification) {
  for (std::size_t i = 0; !manifest.has_spare && i < verification.findings.size(); ++i) {
    const Finding& finding = verification.findings[i];
    if (finding.part == Finding::Part::small_file || verification.report.faults[i].bytes_done)
      continue;
    const std::optional<SealedPart>& part = manifest.shards[finding.shard].sealed;
    if (!part || part->file_bytes > 0) return false;
  }
  return true;
}

// The folder or the file that a seal belongs to.
std::string sealed_subject(const store::Stored& seal) {
  if (seal.directory.filename() != format::seal_suffix) {
    return to_utf8(aio::Path(seal.directory).replace_extension());
  }
  return !seal.directory.parent_path().empty() ? to_utf8(seal.directory.parent_path()) : ".";
}

std::string mending_advice(const store::Stored& stored, bool mends_all) {
  if (!format::is_in_place(stored.manifest)) {
    return mends_all ? "Run `dscheckpoint repair` on the checkpoint" : "";
  }
  return text("Run `dscheckpoint repair` on {}{}. If the change is meant, seal it again by force",
              sealed_subject(stored), mends_all ? "" : ", with a copy");
}

// A sealed file leaves its own name when it gets its path, but in a bucket it may keep both.
bool lacks_path(aio::Context& context, const store::Place& directory, const SealedPart& file) {
  if (directory.is_local()) return store::object_status(context, directory / file.name).has_value();
  const std::unique_ptr<store::Store> objects = store::open(context, directory);
  const auto own = objects->open(file.name, {});
  const auto there = own ? objects->open(file.path, {}) : nullptr;
  try {
    return own && !(there && store::have_same_bytes(*own, *there));
  } catch (const Error& error) {
    if (error.kind() != ErrorKind::incomplete) throw;
    return false; // a running save has just moved the file
  }
}

} // namespace

void warn_of_unpublished(aio::Context& context, const store::Stored& stored) {
  for (const SealedPart& file : format::sealed_files(stored.manifest)) {
    if (!lacks_path(context, stored.directory, file)) continue;
    context.warn(
        text("{}: the sealed file {} is not at its path, so other programs cannot find it. "
             "If no save is running there, run `dscheckpoint repair`",
             to_utf8(stored.directory), quote(file.path)));
  }
}

VerifyReport diagnose(aio::Context& context, const store::Place& directory,
                      const std::function<BlockWatch(const store::Stored&)>& make_watch) {
  const Recovered found = open_or_recover(context, directory);
  warn_of_unpublished(context, found.stored);
  return diagnose(
      context, found,
      verify_stored(context, found.stored, make_watch ? make_watch(found.stored) : BlockWatch()));
}

std::string edit_advice(const store::Stored& stored) {
  if (format::is_in_place(stored.manifest)) {
    return text("To accept the edit, run `dscheckpoint seal --force` on {}. To undo it, run "
                "`dscheckpoint repair --force` there, which needs parity or a copy",
                sealed_subject(stored));
  }
  return "To accept the edit, run `dscheckpoint seal --force` on the checkpoint. To undo it, run "
         "`dscheckpoint repair --force` there, which needs parity or a copy";
}

VerifyReport diagnose(aio::Context& context, const Recovered& found,
                      const Verification& verification) {
  VerifyReport report = verification.report;
  if (report.ok() && !found.fault) return report;
  bool mends_rest = false; // all but the edited files
  std::set<std::string> edited;
  std::map<std::string, std::string> signs; // of each edit
  try {
    const RepairSources no_copies;
    MendingPlan plan(context, found.stored, verification, no_copies);
    if (std::ranges::all_of(verification.findings, &Finding::loses_bytes)) {
      for (const SuspectFile& file : plan.suspect_files()) {
        const std::optional<std::string> sign = plan.sign_of_edit(file);
        if (!sign) continue;
        edited.insert(file.part.path);
        signs[file.part.path] = *sign;
      }
      mends_rest = may_be_mended(found.stored.manifest, verification) && plan.mends_all_but(edited);
    }
  } catch (const Error& error) {
    if (error.kind() == ErrorKind::interrupted) throw;
    report.faults.push_back(error.fault());
  }
  report.repairable = mends_rest && edited.empty();
  report.edited.assign(edited.begin(), edited.end());
  const std::string advice = mending_advice(found.stored, mends_rest);
  const auto advise = [&](Fault& fault) {
    if (fault.kind == ErrorKind::damaged && !advice.empty()) fault.advice = advice;
  };
  for (std::size_t i = 0; i < verification.findings.size(); ++i) {
    Fault& fault = report.faults[i];
    advise(fault);
    const auto sign = signs.find(name_of(found.stored.manifest, verification.findings[i]));
    if (sign == signs.end()) continue;
    fault.cause += "; " + sign->second;
    fault.advice = edit_advice(found.stored);
  }
  if (found.fault) advise(*report.faults.insert(report.faults.begin(), *found.fault));
  return report;
}

} // namespace checkpoint

VerifyReport verify(const std::filesystem::path& path, const IoOptions& options) {
  aio::Context context(options);
  VerifyReport report;
  try {
    report = checkpoint::diagnose(context, store::locate(context, path));
  } catch (const Error& error) {
    if (error.kind() == ErrorKind::interrupted) throw;
    report.faults = error.faults();
  }
  report.statistics = context.statistics();
  return report;
}

ErrorKind gravest_kind(std::span<const Fault> faults) {
  if (faults.empty()) refuse("there are no faults to choose from");
  for (const ErrorKind kind :
       {ErrorKind::damaged, ErrorKind::io, ErrorKind::incomplete, ErrorKind::usage}) {
    if (std::ranges::find(faults, kind, &Fault::kind) != faults.end()) return kind;
  }
  return faults.front().kind;
}

} // namespace dscheckpoint
