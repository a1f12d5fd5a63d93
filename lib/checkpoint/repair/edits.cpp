#include "checkpoint/repair/edits.hpp"

#include "base/failure.hpp"
#include "checkpoint/read/tensor_set.hpp"
#include "checkpoint/repair/diagnosis.hpp"
#include "format/json.hpp"
#include "format/parity.hpp"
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

// Ranges of a checkpoint's shards, checked as they are read. Each is given to the reader as a
// tensor of bytes.
class StoredBytes : public std::enable_shared_from_this<StoredBytes> {
public:
  StoredBytes(const IoOptions& io, store::Stored stored) : context_(io), view_(std::move(stored)) {
    view_.manifest.tensors.clear();
    view_.manifest.files.clear();
  }

  Data add(const std::vector<Extent>& extents) {
    std::uint64_t size_bytes = 0;
    for (const Extent& extent : extents) size_bytes += extent.size_bytes;
    std::vector<TensorInfo>& ranges = view_.manifest.tensors;
    ranges.push_back({std::to_string(ranges.size()), DType::u8, {size_bytes}, {{{}, extents}}});
    return {std::make_shared<Range>(shared_from_this(), ranges.size() - 1), 0, size_bytes};
  }

  void open() { set_ = stored_tensors(context_, std::move(view_)); } // after the last add()

private:
  struct Range final : Source {
    Range(std::shared_ptr<const StoredBytes> all, std::size_t number)
        : owner(std::move(all)), index(number) {}
    void read(std::uint64_t offset, std::span<std::byte> out) const override {
      owner->set_->read(std::array{TensorRange{index, offset, {out.data(), out.size()}}});
    }

    std::shared_ptr<const StoredBytes> owner;
    std::size_t index;
  };

  aio::Context context_;
  store::Stored view_;
  std::unique_ptr<TensorSet> set_;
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

Contents contents_with(const IoOptions& io, const store::Stored& stored,
                       const OpenedFiles& changed) {
  const Manifest& manifest = stored.manifest;
  const auto bytes = std::make_shared<StoredBytes>(io, stored);
  Contents contents{
      .directories = manifest.directories, .metadata = manifest.metadata, .state = manifest.state};
  for (const TensorInfo& tensor : manifest.tensors) {
    if (tensor.alias_of) {
      contents.aliases.push_back({tensor.name, manifest.tensors[*tensor.alias_of].name});
    } else if (tensor.pieces.empty()) {
      contents.tensors.push_back({tensor.name, tensor.dtype, tensor.shape, {}});
    }
    for (const Piece& piece : tensor.pieces) {
      contents.tensors.push_back(
          {tensor.name, tensor.dtype, tensor.shape, bytes->add(piece.data), piece.box});
    }
  }
  for (const FileInfo& file : manifest.files) {
    FileData& data = contents.files.emplace_back(
        FileData{.path = file.path, .metadata = file.metadata, .sealed = file.sealed});
    for (const std::size_t index : file.tensors)
      data.tensors.push_back(manifest.tensors[index].name);
    const auto now = changed.find(file.path);
    data.data = now == changed.end() ? bytes->add(file.data)
                                     : Data(std::make_shared<ObjectBytes>(now->second), 0,
                                            now->second->status().size_bytes);
  }
  bytes->open();
  return contents;
}

// The manifest does not record the share that was asked for, but its largest shard shows it.
double parity_share_of(const Manifest& manifest) {
  if (!manifest.has_spare) return 0;
  const auto largest = std::ranges::max_element(manifest.shards, {}, &ShardInfo::size_bytes);
  const ParityInfo parity = largest->parity.value_or(ParityInfo{});
  return std::clamp(static_cast<double>(parity.rows * parity.row_bytes) /
                        static_cast<double>(largest->size_bytes),
                    format::least_parity_share, format::most_parity_share);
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
  IoOptions reading = context.options();
  reading.on_progress = nullptr;
  const SaveResult saved = save(contents_with(reading, stored, *changed), directory,
                                {.io = context.options(),
                                 .overwrite = true,
                                 .parity = parity.value_or(parity_share_of(stored.manifest)),
                                 .run = stored.manifest.run});
  for (const std::string& fallback : saved.statistics.fallbacks) context.note_fallback(fallback);
  for (const std::string& warning : saved.statistics.warnings) context.warn(warning);
  return saved;
}

} // namespace dscheckpoint::checkpoint
