#include "checkpoint/repair/edits.hpp"

#include "base/failure.hpp"
#include "checkpoint/derive/rewriting.hpp"
#include "checkpoint/repair/diagnosis.hpp"
#include "format/json.hpp"
#include "format/sealed.hpp"
#include "store/sealed.hpp"

#include <algorithm>

namespace dscheckpoint::checkpoint {
namespace {

using OpenedFiles = std::map<std::string, std::shared_ptr<store::Object>>;

class ObjectBytes final : public Source {
public:
  explicit ObjectBytes(std::shared_ptr<store::Object> object) : object_(std::move(object)) {}
  void read(std::uint64_t offset, std::span<std::byte> out) const override {
    object_->read(offset, out);
  }

private:
  std::shared_ptr<store::Object> object_;
};

// Opens the sealed files that `faults` are about. None if any fault is about something else, or
// about a file that is missing or holds tensors.
std::optional<OpenedFiles> open_changed(aio::Context& context, const store::Stored& stored,
                                        const std::vector<Fault>& faults) {
  OpenedFiles changed;
  const std::vector<SealedPart> parts = format::sealed_files(stored.manifest);
  for (const Fault& fault : faults) {
    // An acceptance that was cut short has left the file under its own name.
    const auto part = std::ranges::find_if(parts, [&](const SealedPart& each) {
      return fault.path == to_utf8(store::sealed_path(stored.directory, each)) ||
             fault.path == to_utf8(stored.directory / each.name);
    });
    if (fault.kind != ErrorKind::damaged || part == parts.end()) return std::nullopt;
    auto object = store::open_sealed(context, stored.directory, *part, {});
    const auto file = std::ranges::find(stored.manifest.files, part->path, &FileInfo::path);
    if (!object || !object->status().regular || !file->tensors.empty()) return std::nullopt;
    changed[part->path] = std::move(object);
  }
  return changed;
}

bool is_broken_json(const std::string& path, store::Object& file) {
  if (!path.ends_with(".json")) return false;
  const std::string content = file.read_start(limits::max_manifest_bytes);
  try {
    static_cast<void>(json::Document(content));
    return false;
  } catch (const Error&) {
    return true;
  }
}

} // namespace

void refuse_edited(aio::Context& context, const store::Place& directory) {
  std::string edited;
  try {
    const store::Stored stored = store::open_stored(context, directory);
    if (format::sealed_files(stored.manifest).empty()) return;
    const VerifyReport report = diagnose(context, directory);
    const auto failure = std::ranges::find(report.faults, ErrorKind::io, &Fault::kind);
    if (failure != report.faults.end()) throw Error(*failure);
    const std::optional<OpenedFiles> changed = open_changed(context, stored, report.faults);
    if (!changed || changed->empty() || changed->size() != report.edited.size()) return;
    for (const auto& [path, file] : *changed) {
      if (is_broken_json(path, *file)) return;
    }
    edited = report.edited.front();
  } catch (const Error& error) {
    // A disk's read error is damage, but a failed request says nothing about the checkpoint.
    const bool is_failed_request = error.kind() == ErrorKind::io && !directory.is_local();
    if (error.kind() == ErrorKind::interrupted || is_failed_request) throw;
    return; // more is wrong than an edit
  }
  throw Error(Fault{
      .kind = ErrorKind::usage,
      .cause = text("its file {} looks edited since the save", quote(edited)),
      .operation = "resume",
      .path = to_utf8(directory),
      .advice = text(
          "To accept the edit, run `dscheckpoint seal --force {0}`. If nobody has edited "
          "it, move the folder away, or if it has parity run `dscheckpoint repair --force {0}`",
          to_utf8(directory))});
}

std::optional<SaveResult> accept_edits(aio::Context& context, const store::Place& directory,
                                       std::optional<double> parity) {
  const store::Stored stored = store::open_stored(context, directory);
  std::vector<Fault> faults = verify_stored(context, stored).report.faults;
  if (faults.empty()) return std::nullopt;
  const std::optional<OpenedFiles> changed = open_changed(context, stored, faults);
  if (!changed) {
    faults.front().advice = "In a checkpoint, --force accepts only changes to sealed files that "
                            "hold no tensors. Run `dscheckpoint repair` first";
    throw Error(std::move(faults));
  }
  const auto take_files = [&](Derivation& derivation) {
    for (DerivedFile& file : derivation.files) {
      const auto now = changed->find(file.path);
      if (now == changed->end()) continue;
      file.data = {std::make_shared<ObjectBytes>(now->second), 0, now->second->status().size_bytes};
      file.stretch.reset();
    }
  };
  const SaveResult saved = rewrite(stored, {.io = context.options(),
                                            .parity = parity,
                                            .run = stored.manifest.run,
                                            .change = take_files});
  for (const std::string& fallback : saved.statistics.fallbacks) context.note_fallback(fallback);
  for (const std::string& warning : saved.statistics.warnings) context.warn(warning);
  return saved;
}

} // namespace dscheckpoint::checkpoint
