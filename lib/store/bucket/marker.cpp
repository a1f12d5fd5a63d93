#include "store/bucket/marker.hpp"

#include "base/failure.hpp"
#include "format/json.hpp"
#include "format/names.hpp"
#include "format/sealed.hpp"
#include "store/saves.hpp"

#include <algorithm>
#include <array>

namespace dscheckpoint::store::bucket {
namespace {

constexpr std::array<std::string_view, 3> state_names{"running", "committing", "dead"};

Marker decode_marker(std::string_view source) {
  const json::Document document(source);
  const json::Value root = document.root();
  const auto* const state = std::ranges::find(state_names, root.at("dscheckpoint").string());
  if (state == state_names.end()) malformed("the state is unknown");
  Marker marker{static_cast<Marker::State>(state - state_names.begin()),
                std::chrono::milliseconds(root.at("lease_ms").whole()),
                std::string(root.at("replaces").string())};
  if (const std::optional<json::Value> paths = root.find("moves")) {
    marker.moves_files = true;
    for (const json::Value& path : paths->elements()) {
      format::check_sealed_path(marker.paths.emplace_back(path.string()));
    }
  }
  return marker;
}

} // namespace

std::string Marker::encode() const {
  json::Writer out;
  out.begin_object().key("dscheckpoint").string(state_names.at(static_cast<std::size_t>(state)));
  out.key("lease_ms").whole(lease.count()).key("replaces").string(replaces);
  if (moves_files) out.key("moves").strings(paths);
  return out.key("nonce").string(new_id()).end_object().take();
}

std::string marker_of(std::string_view id) {
  return format::marker_name(id, format::Role::pending);
}

std::optional<Marker> read_marker(const Folder& folder, const std::string& id) {
  const std::optional<Head> head = folder.head(marker_of(id), limits::max_manifest_bytes);
  if (!head) return std::nullopt;
  Marker marker; // an empty one has come with a copy of a folder, and no save belongs to it
  try {
    if (head->size_bytes > 0 || !has_check_digits(id)) marker = decode_marker(head->start);
  } catch (const Error&) {
    return std::nullopt;
  }
  marker.etag = head->etag;
  marker.age = head->age;
  return marker;
}

bool update_marker(const Folder& folder, const std::string& id, const Marker& marker) {
  constexpr unsigned most_tries = 8; // a heartbeat that was given up may still land in between
  for (unsigned tries = 0; tries < most_tries; ++tries) {
    const std::optional<Marker> now = read_marker(folder, id);
    if (!now || now->state == Marker::State::dead) break;
    if (folder.put_if(marker_of(id), marker.encode(), now->etag)) return true;
  }
  return false;
}

} // namespace dscheckpoint::store::bucket
