#include "checkpoint/group/visibility.hpp"

#include "base/failure.hpp"
#include "checkpoint/group/rendezvous.hpp"
#include "format/names.hpp"

namespace dscheckpoint::checkpoint {

void await_objects(Coordinator& coordinator, const CallId& call, const store::Place& directory,
                   store::Store& place, std::map<std::string, std::uint64_t> unseen) {
  const auto all_there = [&] {
    std::vector<std::string> names;
    names.reserve(unseen.size());
    for (const auto& each : unseen) names.push_back(each.first);
    const auto sizes = place.sizes(names);
    for (std::size_t i = 0; i < names.size(); ++i) {
      if (sizes[i] == unseen.at(names[i])) unseen.erase(names[i]);
    }
    // In a huge folder, only a listing refreshes an NFS client.
    if (!unseen.empty()) static_cast<void>(place.list());
    return unseen.empty();
  };
  if (coordinator.wait_for(all_there)) return;
  const std::string& name = unseen.begin()->first;
  throw Error(
      Fault{.kind = ErrorKind::incomplete,
            .cause = text("rank {} has written this shard, but rank 0 does not find it whole",
                          format::saving_rank(name, call.size)),
            .operation = "save",
            .path = to_utf8(directory / name),
            .advice = text("Check that nothing else removes files there. {}", caching_advice)});
}

void await_marker(Coordinator& coordinator, const store::Place& directory, store::Store& place,
                  const std::string& id) {
  const std::string marker = format::marker_name(id, format::Role::pending);
  const auto is_there = [&] { return place.status(marker).has_value(); };
  if (coordinator.wait_for(is_there)) return;
  throw Error(Fault{.kind = ErrorKind::incomplete,
                    .cause = "rank 0 has begun its save, but this rank does not find it there",
                    .operation = "save",
                    .path = to_utf8(directory),
                    .advice = text("All ranks must name one folder on a shared file system, or "
                                   "one place in a bucket. {}",
                                   caching_advice)});
}

} // namespace dscheckpoint::checkpoint
