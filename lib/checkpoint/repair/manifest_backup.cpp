#include "checkpoint/repair/manifest_backup.hpp"

#include "aio/paths.hpp"
#include "base/failure.hpp"
#include "checkpoint/read/shard_reader.hpp"
#include "dscheckpoint/limits.hpp"
#include "format/manifest.hpp"
#include "format/names.hpp"

#include <algorithm>

namespace dscheckpoint::checkpoint {
namespace {

// Empty if there is no such file, or it cannot be a manifest.
std::string read_if_present(aio::Context& context, const aio::Path& path) {
  const auto file = aio::File::open_if_present(context, path, aio::Access::read);
  if (!file) return {};
  const aio::FileStatus status = file->status();
  if (status.type != aio::FileType::regular || status.size_bytes > limits::max_manifest_bytes) {
    return {};
  }
  file->drop_cache();
  return file->read_text(0, status.size_bytes);
}

// The save that the broken manifest still names, or else the only one that can have committed.
std::optional<std::string> committed_id(aio::Context& context, const aio::Path& directory,
                                        std::string_view remains) {
  std::vector<std::string> unmarked;
  for (const auto& [id, files] : list_saves(context, directory)) {
    if (remains.find(text("\"name\":\"{}-", id)) != std::string_view::npos) return id;
    if (!files.starting && !files.pending && !files.dead) unmarked.push_back(id);
  }
  return unmarked.size() == 1 ? std::optional(unmarked.front()) : std::nullopt;
}

std::optional<Recovered> recover_manifest(aio::Context& context, const aio::Path& directory,
                                          const std::vector<aio::Path>& copies, bool readable) {
  const std::string remains = readable ? read_if_present(context, manifest_path(directory)) : "";
  if (const std::optional<std::string> original = format::undo_text_conversion(remains)) {
    return Recovered{{directory, format::decode_manifest(*original), {}, original->size()},
                     remains.substr(0, format::manifest_seal_bytes),
                     manifest_path(directory)};
  }
  const std::optional<std::string> id = committed_id(context, directory, remains);
  if (!id) return std::nullopt;
  std::vector<aio::Path> sources{directory / format::backup_name(*id)};
  for (const aio::Path& copy : copies) {
    sources.push_back(manifest_path(copy));
    sources.push_back(copy / format::backup_name(*id));
  }
  for (const aio::Path& source : sources) {
    Recovered found{{directory}, remains.substr(0, format::manifest_seal_bytes), source};
    try {
      found.stored.manifest_bytes =
          read_manifest_copy(context, source, found.stored.manifest).size();
    } catch (const Error& error) {
      if (error.kind() != ErrorKind::damaged) throw;
    }
    if (found.stored.manifest.id == *id) return found;
  }
  return std::nullopt;
}

} // namespace

void write_manifest_copy(aio::Context& context, const aio::Path& path, std::string_view encoded,
                         bool read_back) {
  aio::File file(context, path, aio::Access::create);
  file.write(0, bytes_of(encoded));
  file.sync();
  file.close();
  if (read_back && read_if_present(context, path) != encoded) {
    throw Error(damage_in(path, "it does not read back as it was written"));
  }
}

std::string read_manifest_copy(aio::Context& context, const aio::Path& path, Manifest& manifest) {
  std::string encoded = read_if_present(context, path);
  if (!format::is_sealed(encoded))
    encoded = format::undo_text_conversion(encoded).value_or(encoded);
  manifest = parsing(path, damage_advice, [&] {
    if (encoded.empty()) malformed("it is missing or empty");
    return format::decode_manifest(encoded);
  });
  return encoded;
}

void check_backup(aio::Context& context, const Stored& stored) {
  const aio::Path path = stored.directory / format::backup_name(stored.manifest.id);
  const std::string encoded = read_if_present(context, path);
  if (encoded.starts_with(stored.seal) && format::is_sealed(encoded)) return;
  check_not_replaced(context, stored);
  throw Error(damage_in(path, text("the spare manifest is {}; no tensor is harmed",
                                   encoded.empty() ? "missing or empty" : "damaged")));
}

Recovered open_or_recover(aio::Context& context, const aio::Path& directory,
                          const std::vector<aio::Path>& copies) {
  try {
    Recovered found{open_stored(context, directory, true), {}, manifest_path(directory)};
    found.seal = found.stored.seal;
    return found;
  } catch (const Error& error) {
    // A missing permission or descriptor says nothing against the file, but a failing device does.
    const bool unreadable = error.kind() == ErrorKind::io &&
                            aio::status_of(error.fault().os_code, "").cause == aio::Cause::other;
    const bool missing = error.kind() == ErrorKind::incomplete;
    if (error.kind() != ErrorKind::damaged && !missing && !unreadable) throw;
    std::optional<Recovered> found = recover_manifest(context, directory, copies, !unreadable);
    if (!found) throw;
    if (missing && !found->seal.empty()) throw; // a save has committed since we looked
    found->fault =
        missing ? damage_in(manifest_path(directory), "the manifest is missing") : error.fault();
    if (unreadable) found->unreadable = aio::status_if_present(context, manifest_path(directory));
    if (unreadable && !found->unreadable) throw;
    return std::move(*found);
  }
}

} // namespace dscheckpoint::checkpoint
