#include "store/registry.hpp"

#include "aio/location.hpp"
#include "aio/paths.hpp"
#include "base/text.hpp"
#include "format/names.hpp"
#include "store/file/file_store.hpp"
#include "store/sealed.hpp"

#ifdef DSCHECKPOINT_HAS_S3
#include "store/s3/s3_store.hpp"
#endif

#include <map>

namespace dscheckpoint::store {
namespace {

// Never destroyed, as a background save may run while the process exits.
std::map<Path::string_type, Opener>& openers() {
  static auto* const by_prefix = new std::map<Path::string_type, Opener>{
#ifdef DSCHECKPOINT_HAS_S3
      {"s3://", open_s3_store}
#endif
  };
  return *by_prefix;
}

const Opener* opener_for(const Path& path) {
  for (const auto& [prefix, opener] : openers()) {
    if (path.native().starts_with(prefix)) return &opener;
  }
  return nullptr;
}

Path locate_url(const Path& typed) {
#ifdef DSCHECKPOINT_HAS_S3
  for (const char* prefix : {"s3://", "gs://", "az://"}) {
    if (typed.native().starts_with(prefix)) check_s3_url(typed);
  }
#endif
  return typed.has_filename() ? typed : typed.parent_path();
}

} // namespace

void serve(std::string_view scheme, Opener opener) {
  openers()[from_utf8(text("{}://", scheme)).native()] = std::move(opener);
}

std::string& last_credential_process() {
  static auto* const command = new std::string;
  return *command;
}

std::string& gateway_command() {
  static auto* const command = new std::string;
  return *command;
}

void serve_through_gateway(std::string command) {
  gateway_command() = std::move(command);
#ifdef DSCHECKPOINT_HAS_S3
  for (const char* scheme : {"gs", "az"}) serve(scheme, open_s3_store);
#endif
}

bool is_file_path(const Path& path) { return opener_for(path) == nullptr; }

Path locate(const Path& typed) {
  return is_file_path(typed) ? aio::locate(typed) : locate_url(typed);
}

Path locate(aio::Context& context, const Path& typed) {
  return is_file_path(typed) ? aio::locate(context, typed) : locate_url(typed);
}

Path key_of(const Path& typed) {
  const Path path = locate(typed);
  return is_file_path(path) ? aio::tidy_path(path.lexically_normal()) : path;
}

std::unique_ptr<Store> open(aio::Context& context, const Path& place) {
  const Opener* opener = opener_for(place);
  return opener != nullptr ? (*opener)(context, place) : open_file_store(context, place);
}

std::shared_ptr<Object> open_object(aio::Context& context, const Path& path, ReadHints hints) {
  return open(context, path.parent_path())->open(to_utf8(path.filename()), hints);
}

std::optional<ObjectStatus> object_status(aio::Context& context, const Path& path) {
  return open(context, path.parent_path())->status(to_utf8(path.filename()));
}

void add_source_if_readable(aio::Context& context, const Path& path) {
  aio::FileStatus unused;
  if (is_file_path(path) && context.os().status(path, true, unused).ok()) {
    context.privacy().add_source(path);
  }
}

void add_source(aio::Context& context, const Path& directory, const Manifest& manifest) {
  if (!is_file_path(directory)) return;
  // A damaged checkpoint may lack any of these.
  const auto add = [&](const Path& path) {
    if (aio::status_if_present(context, path)) context.privacy().add_source(path);
  };
  add(directory / format::manifest_name);
  for (const ShardInfo& shard : manifest.shards) {
    add(directory / shard.name);
    if (!shard.sealed || shard.sealed->offset != 0) continue;
    const auto [root, path] = sealed_place(directory, *shard.sealed);
    add(directory / shard.sealed->name);
    add(root / from_utf8(path));
  }
}

} // namespace dscheckpoint::store
