#include "store/registry.hpp"

#include "aio/location.hpp"
#include "aio/paths.hpp"
#include "base/text.hpp"
#include "format/names.hpp"
#include "store/bucket/bucket_store.hpp"
#include "store/file/file_store.hpp"
#include "store/sealed.hpp"

#ifdef DSCHECKPOINT_HAS_S3
#include "store/s3/s3_bucket.hpp"
#endif

#include <algorithm>
#include <map>

namespace dscheckpoint::store {
namespace {

// Never destroyed, as a background save may run while the process exits.
std::map<Path::string_type, Driver>& drivers() {
  static auto* const by_prefix = new std::map<Path::string_type, Driver>{
#ifdef DSCHECKPOINT_HAS_S3
      {Path("s3://").native(), bucket::driver_of(s3::open_bucket)}
#endif
  };
  return *by_prefix;
}

const Driver* driver_for(const Path& path) { // null for a local path
  for (const auto& [prefix, driver] : drivers()) {
    if (path.native().starts_with(prefix)) return &driver;
  }
  return nullptr;
}

Path locate_url(const Path& typed) {
  bucket::check_url(typed);
  return typed.has_filename() ? typed : typed.parent_path();
}

} // namespace

void serve(std::string_view scheme, Driver driver) {
  drivers()[from_utf8(text("{}://", scheme)).native()] = std::move(driver);
}

std::string& last_credential_process() {
  static auto* const command = new std::string;
  return *command;
}

// On Windows, joining a name to a Path puts a backslash between them.
Place::Place(Path located) : path_(std::move(located)) {
  if (Path::preferred_separator == '/' || is_local()) return;
  Path::string_type url = path_.native();
  std::ranges::replace(url, Path::preferred_separator, Path::value_type{'/'});
  path_ = std::move(url);
}

bool Place::is_local() const { return driver_for(path_) == nullptr; }

Place Place::operator/(const Path& name) const {
  return Place(is_local() ? path_ / name : Path(path_).concat("/").concat(name.generic_u8string()));
}

Place locate(const Path& typed) {
  return Place(driver_for(typed) == nullptr ? aio::locate(typed) : locate_url(typed));
}

Place locate(aio::Context& context, const Path& typed) {
  return Place(driver_for(typed) == nullptr ? aio::locate(context, typed) : locate_url(typed));
}

Path key_of(const Path& typed) {
  const Place place = locate(typed);
  return place.is_local() ? aio::tidy_path(place.path().lexically_normal()) : place.path();
}

std::unique_ptr<Store> open(aio::Context& context, const Place& place) {
  const Driver* driver = driver_for(place);
  return driver != nullptr ? driver->open_store(context, place) : open_file_store(context, place);
}

std::unique_ptr<Commits> commits(aio::Context& context, const Place& place) {
  const Driver* driver = driver_for(place);
  return driver != nullptr ? driver->open_commits(context, place)
                           : open_file_commits(context, place);
}

std::shared_ptr<Object> open_object(aio::Context& context, const Place& object, ReadHints hints) {
  return open(context, object.parent_path())->open(to_utf8(object.filename()), hints);
}

std::optional<ObjectStatus> object_status(aio::Context& context, const Place& object) {
  return open(context, object.parent_path())->status(to_utf8(object.filename()));
}

void add_source_if_readable(aio::Context& context, const Place& path) {
  aio::FileStatus unused;
  if (path.is_local() && context.os().status(path, true, unused).ok()) {
    context.privacy().add_source(path);
  }
}

void add_source(aio::Context& context, const Place& directory, const Manifest& manifest) {
  if (!directory.is_local()) return;
  // A damaged checkpoint may lack any of these.
  const auto add = [&](const Place& path) {
    if (aio::status_if_present(context, path)) context.privacy().add_source(path);
  };
  add(directory / format::manifest_name);
  aio::side_by_side(manifest.shards.size(), [&](std::size_t index) {
    const ShardInfo& shard = manifest.shards[index];
    add(directory / shard.name);
    if (!shard.sealed || shard.sealed->offset != 0) return;
    const auto [root, path] = sealed_place(directory, *shard.sealed);
    add(directory / shard.sealed->name);
    add(root / from_utf8(path));
  });
}

} // namespace dscheckpoint::store
