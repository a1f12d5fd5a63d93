#include "aio/paths.hpp"
#include "audit/seal.hpp"
#include "audit/walk.hpp"
#include "base/failure.hpp"
#include "checkpoint/repair/diagnosis.hpp"
#include "format/names.hpp"
#include "format/sealed.hpp"
#include "store/sealed.hpp"

namespace dscheckpoint::auditing {
namespace {

aio::Path whole_path(const aio::Path& path) {
  if (!interop::is_local(path)) return store::Place(path);
  return aio::tidy_path(aio::absolute_path(path).lexically_normal());
}

// Unlike store::find_seal(), it also finds a seal that has been uploaded with its files.
std::optional<store::Place> find_any_seal(aio::Context& context, const store::Place& sealed) {
  if (sealed.is_local()) return store::find_seal(context, sealed);
  const bool is_file = interop::status_if_visible(context, sealed).has_value();
  const store::Place seal = store::seal_path(sealed, !is_file);
  const bool is_there = interop::status_if_visible(context, store::manifest_path(seal)) ||
                        interop::find_source(context, seal);
  return is_there ? std::optional(seal) : std::nullopt;
}

// The manifest does not list the tensors of a private or a small file, so its header names them.
void name_unlisted_tensors(aio::Context& context, std::vector<Fault>& faults) {
  std::string path;
  std::vector<checkpoint::FileToSeal::Tensor> tensors;
  for (Fault& fault : faults) {
    if (fault.files.empty() || !fault.tensors.empty() || !fault.offset || fault.bytes_done)
      continue;
    if (std::exchange(path, fault.path) != fault.path) {
      tensors.clear();
      faults_of([&] { tensors = tensors_in(context, from_utf8(path)); });
    }
    for (const auto& [info, offset] : tensors) {
      if (offset < *fault.offset + fault.bytes_expected.value_or(0) &&
          offset + byte_size(info.dtype, info.shape) > *fault.offset) {
        fault.tensors.push_back(info.name);
      }
    }
  }
}

} // namespace

std::optional<aio::Path> find_covering_seal(aio::Context& context, const aio::Path& path) {
  std::optional<aio::Path> found;
  faults_of([&] { // what is wrong with `path` itself shows when it is opened
    if (find_any_seal(context, store::Place(path))) found = path;
    for (aio::Path above = whole_path(path); !found && !interop::is_top(above);) {
      above = above.parent_path();
      if (!find_any_seal(context, store::Place(above))) continue;
      bool covers = true; // a seal that cannot be opened may
      faults_of([&] { covers = !Seal(context, store::Place(above)).files_at(path).empty(); });
      if (covers) found = above;
    }
  });
  return found;
}

Seal::Seal(aio::Context& context, store::Place sealed)
    : context_(context), sealed_(std::move(sealed)),
      found_(checkpoint::open_or_recover(
          context, find_any_seal(context, sealed_).value_or(store::seal_path(sealed_, false)))) {
  if (!format::is_in_place(manifest()))
    refuse("{} is a checkpoint, and no seal", to_utf8(found_.stored.directory));
}

bool Seal::is_of_folder() const {
  return found_.stored.directory.filename() == format::seal_suffix;
}

std::string Seal::start_of(const aio::Path& path) const {
  std::string start;
  for (const aio::Path& part : whole_path(path).lexically_relative(whole_path(sealed_))) {
    if (part != ".") start += (start.empty() ? "" : "/") + to_utf8(part);
  }
  return start;
}

std::optional<std::string> Seal::below(const std::string& start, const std::string& file) const {
  if (!is_of_folder() || file == start) return "";
  if (start.empty()) return file;
  return file.starts_with(start + "/") ? std::optional(file.substr(start.size() + 1))
                                       : std::nullopt;
}

std::vector<aio::Path> Seal::files_at(const aio::Path& path) const {
  const std::string start = start_of(path);
  store::SealScope scope(context_, found_.stored);
  std::vector<aio::Path> files;
  for (const FileInfo& file : manifest().files) {
    const std::optional<std::string> rest = below(start, file.path);
    if (!rest || !scope.covers(file.path)) continue;
    files.push_back(rest->empty() ? path : aio::path_below(path, *rest));
  }
  return files;
}

std::vector<aio::Path> Seal::inner(const aio::Path& path) const {
  return store::list_seal_contents(context_, path).inner;
}

VerifyReport Seal::verify(const aio::Path& path) const {
  const std::string start = start_of(path);
  std::map<std::string, aio::FileStatus> others; // in a bucket, the walk checks those by themselves
  if (sealed_.is_local()) others = store::list_seal_contents(context_, path).files;
  for (const FileInfo& file : manifest().files) {
    if (const auto rest = below(start, file.path)) others.erase(*rest);
  }
  checkpoint::warn_of_unpublished(context_, found_.stored);
  const auto is_wanted = [&](const std::string& file) { return below(start, file).has_value(); };
  const checkpoint::Verification found =
      start.empty() ? checkpoint::verify_stored(context_, found_.stored)
                    : checkpoint::verify_sealed_files(context_, found_.stored, is_wanted);
  VerifyReport report = checkpoint::diagnose(context_, found_, found);
  report.tensor_count = std::ranges::count_if(manifest().tensors, [&](const TensorInfo& tensor) {
    if (tensor.pieces.empty() || tensor.pieces.front().data.empty()) return start.empty();
    return std::ranges::binary_search(found.shards, tensor.pieces.front().data.front().shard);
  });
  report.shard_count = files_at(path).size();
  name_unlisted_tensors(context_, report.faults);
  if (others.empty()) return report;
  Fault fault{.kind = ErrorKind::flagged,
              .cause = text("the seal does not cover {}", counted(others.size(), "new file")),
              .operation = "check",
              .path = to_utf8(path),
              .advice = "If they are meant to be there, seal it again by force"};
  for (const auto& other : others) fault.files.push_back(other.first);
  report.faults.push_back(std::move(fault));
  return report;
}

} // namespace dscheckpoint::auditing
