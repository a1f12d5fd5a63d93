#include "store/bucket/publishing.hpp"

#include "base/failure.hpp"
#include "format/sealed.hpp"
#include "store/bucket/download.hpp"

#include <algorithm>

namespace dscheckpoint::store::bucket {
namespace {

// A sealed file, with the sizes of the objects under its two names.
struct FoundFile {
  SealedPart part;
  std::optional<std::uint64_t> own_bytes;
  std::optional<std::uint64_t> path_bytes;
};

// While the file has its own name, an object with other bytes at its path is somebody else's.
bool is_at_path(const Folder& folder, const FoundFile& file) {
  if (!file.path_bytes || !file.own_bytes) return file.path_bytes.has_value();
  if (file.own_bytes != file.path_bytes) return false;
  const std::shared_ptr<Object> own = open_download(folder, file.part.name, {});
  const std::shared_ptr<Object> there = open_download(folder, file.part.path, {});
  return there && (!own || have_same_bytes(*own, *there));
}

std::vector<FoundFile> find_files(const Folder& folder, const Manifest& manifest) {
  // A seal's files lie outside its folder, and a bucket has no seals of its own.
  const std::vector<SealedPart> parts = format::sealed_files(manifest);
  if (parts.empty() || format::is_in_place(manifest)) return {};
  const auto is_nested = [](const SealedPart& part) {
    return part.path.find('/') != part.path.npos;
  };
  std::map<std::string, std::uint64_t> sizes;
  for (const Entry& entry : folder.list(std::ranges::any_of(parts, is_nested))) {
    if (!entry.is_folder) sizes[entry.name] = entry.size_bytes;
  }
  const auto size_of = [&](const std::string& name) {
    const auto found = sizes.find(name);
    return found == sizes.end() ? std::nullopt : std::optional(found->second);
  };
  std::vector<FoundFile> files;
  files.reserve(parts.size());
  for (const SealedPart& part : parts)
    files.push_back({part, size_of(part.name), size_of(part.path)});
  return files;
}

// Small files go side by side. A large one goes alone, as its copy has many parts in flight.
void copy_files(const Folder& folder, const std::vector<SealedPart>& parts, bool to_paths) {
  const auto copy = [&](const Folder& own, const SealedPart& part) {
    const std::string& from = to_paths ? part.name : part.path;
    if (own.copy(own, from, to_paths ? part.path : part.name, part.name)) return;
    // Another process that copies or repairs the same checkpoint may have made the move.
    if (const auto there = to_paths ? own.head(part.path) : std::nullopt) {
      if (there->size_bytes == part.file_bytes) return;
    }
    throw Error(Fault{.kind = ErrorKind::incomplete,
                      .cause = "it was replaced or deleted while it was being moved",
                      .operation = "CopyObject",
                      .path = to_utf8(own.path_of(from)),
                      .advice = "Try again when nothing else writes there"});
  };
  std::vector<SealedPart> small;
  for (const SealedPart& part : parts) {
    part.file_bytes <= part_bytes_for(0) ? small.push_back(part) : copy(folder, part);
  }
  folder.for_each(small.size(),
                  [&](const Folder& own, std::size_t index) { copy(own, small[index]); });
}

} // namespace

void check_paths_free(const Folder& folder, const Manifest& manifest) {
  for (const FoundFile& file : find_files(folder, manifest)) {
    if (!file.path_bytes) continue;
    throw Error(Fault{.kind = ErrorKind::exists,
                      .cause = "a sealed file would replace it",
                      .operation = "seal",
                      .path = to_utf8(folder.path_of(file.part.path)),
                      .advice = "Move it away, or ask to overwrite"});
  }
}

void publish_files(const Folder& folder, const Manifest& manifest,
                   const std::function<bool()>& is_alone) {
  std::vector<SealedPart> waiting;
  std::vector<std::string> own_names;
  for (const FoundFile& file : find_files(folder, manifest)) {
    if (!file.own_bytes) continue;
    waiting.push_back(file.part);
    own_names.push_back(file.part.name);
  }
  copy_files(folder, waiting, true);
  if (!own_names.empty() && is_alone()) folder.remove_all(own_names);
}

void retract_files(const Folder& folder, const Manifest& manifest,
                   const std::function<void()>& before_deleting) {
  std::vector<SealedPart> waiting;
  std::vector<std::string> paths;
  for (const FoundFile& file : find_files(folder, manifest)) {
    if (!is_at_path(folder, file)) continue;
    if (!file.own_bytes) waiting.push_back(file.part);
    paths.push_back(file.part.path);
  }
  copy_files(folder, waiting, false);
  before_deleting();
  folder.remove_all(paths);
}

std::vector<std::string> published_paths(const Folder& folder, const Manifest& manifest) {
  std::vector<std::string> paths;
  for (const FoundFile& file : find_files(folder, manifest)) {
    if (is_at_path(folder, file)) paths.push_back(file.part.path);
  }
  return paths;
}

} // namespace dscheckpoint::store::bucket
