#include "store/manifest.hpp"

#include "aio/file.hpp"
#include "base/failure.hpp"
#include "dscheckpoint/limits.hpp"
#include "format/manifest.hpp"
#include "format/names.hpp"
#include "format/sealed.hpp"

namespace dscheckpoint::store {
namespace {

[[noreturn]] void explain_no_manifest(aio::Context& context, const Place& directory) {
  open(context, directory)->check_present();
  Fault fault{.kind = ErrorKind::incomplete, .operation = "open", .path = to_utf8(directory)};
  if (commits(context, directory)->saves().empty()) {
    fault.cause = "there is no checkpoint here: it has no manifest.json";
    fault.advice = "Check the path";
  } else {
    fault.cause = "no committed checkpoint: it has the files of a save, but no manifest.json";
    fault.advice = "If that save is still running, wait for it; else use an earlier checkpoint";
  }
  throw Error(std::move(fault));
}

} // namespace

Place manifest_path(const Place& directory) { return directory / format::manifest_name; }

Stored open_stored(aio::Context& context, const Place& directory, bool from_storage) {
  const std::unique_ptr<Store> place = open(context, directory);
  const auto object = place->open(format::manifest_name, {.from_storage = from_storage});
  if (!object) explain_no_manifest(context, directory);
  parsing(object->path(), damage_advice, [&] {
    if (!object->status().regular) malformed("it is not a regular file");
    check_limit("the manifest's size", object->status().size_bytes, limits::max_manifest_bytes);
  });
  const std::string source = object->read_start(limits::max_manifest_bytes);
  return {directory,
          parsing(object->path(), damage_advice, [&] { return format::decode_manifest(source); }),
          source.substr(0, format::manifest_stamp_bytes), source.size()};
}

void refuse_plain_objects(aio::Context& context, const Place& place, std::string_view command) {
  if (place.is_local() || read_stamp(context, place)) return;
  const bool is_plain = open(context, place)->presence() == Presence::absent
                            ? !place.parent_path().is_local() && object_status(context, place)
                            : commits(context, place)->saves().empty();
  if (!is_plain) return;
  throw Error(Fault{.kind = ErrorKind::usage,
                    .cause = "in a bucket this works only on a checkpoint, and that is none",
                    .operation = std::string(command),
                    .path = to_utf8(place),
                    .advice = "Download the files with any seal that they have, run the command on "
                              "the copy, and upload the result"});
}

std::optional<std::string> read_manifest_start(aio::Context& context, const Place& directory,
                                               std::uint64_t most_bytes) {
  return aio::reopening([&]() -> std::optional<std::string> {
    const auto object = open_object(context, manifest_path(directory));
    if (!object) return std::nullopt;
    return object->status().regular ? object->read_start(most_bytes) : "";
  });
}

std::optional<std::string> read_stamp(aio::Context& context, const Place& directory) {
  return read_manifest_start(context, directory, format::manifest_stamp_bytes);
}

std::string read_manifest_text(aio::Context& context, const Place& path) {
  const auto object = open_object(context, path, {.from_storage = true});
  const bool possible = object && object->status().regular &&
                        object->status().size_bytes <= limits::max_manifest_bytes;
  return possible ? object->read_start(limits::max_manifest_bytes) : "";
}

std::string read_manifest_copy(aio::Context& context, const Place& path, Manifest& manifest) {
  std::string encoded = read_manifest_text(context, path);
  if (!format::matches_stamp(encoded))
    encoded = format::undo_text_conversion(encoded).value_or(encoded);
  manifest = parsing(path, damage_advice, [&] {
    if (encoded.empty()) malformed("it is missing or empty");
    return format::decode_manifest(encoded);
  });
  return encoded;
}

std::optional<Stored> open_if_sealing(aio::Context& context, const Place& directory) {
  const auto start = read_manifest_start(context, directory, format::requires_bytes);
  if (!format::requires_sealed_files(start.value_or(""))) return std::nullopt;
  try {
    return open_stored(context, directory);
  } catch (const Error& error) {
    if (error.kind() == ErrorKind::io || error.kind() == ErrorKind::interrupted) throw;
    return std::nullopt;
  }
}

} // namespace dscheckpoint::store
