#include "checkpoint/copy/shared_copy.hpp"

#include "base/failure.hpp"
#include "checkpoint/copy/object_copy.hpp"
#include "checkpoint/group/exchange.hpp"
#include "checkpoint/group/visibility.hpp"
#include "format/checksum.hpp"
#include "format/names.hpp"
#include "format/parity.hpp"

namespace dscheckpoint::checkpoint {
namespace {

// The offer is a list of these, and each rank's result is empty or says why it has failed.
enum OfferField { copy_id, folder_name, source_stamp, is_verified, field_count };

void transfer_share(aio::Context& context, Coordinator& coordinator, const CallId& call,
                    const store::Place& from, const store::Place& to,
                    const std::vector<std::string>& offer) {
  const aio::Path name = from_utf8(offer[folder_name]).filename();
  const store::Stored source = store::open_stored(context, from / name);
  if (source.stamp != offer[source_stamp]) refuse("it sees another checkpoint than rank 0 does");
  const store::Place directory = to / name;
  await_marker(coordinator, directory, *store::open(context, directory), offer[copy_id]);
  const std::unique_ptr<store::Transaction> transaction =
      store::commits(context, directory)->join(call, offer[copy_id]);
  ObjectCopy objects(context, source, directory, *transaction, !offer[is_verified].empty());
  for (std::size_t index = 0; index < source.manifest.shards.size(); ++index) {
    const std::string& shard = source.manifest.shards[index].name;
    if (format::saving_rank(shard, call.size) == call.rank) objects.copy_shard(index);
  }
  transaction->persist();
  coordinator.check();
  transaction->hand_over();
}

} // namespace

std::set<std::uint32_t> lead_shared_copy(aio::Context& context, const CallId& call,
                                         const CopyOffer& offer,
                                         const std::function<void()>& own_share) {
  std::set<std::uint32_t> helpers;
  const std::unique_ptr<Coordinator> coordinator = make_coordinator(context, call, "mirror");
  coordinator->attend([&] {
    coordinator->broadcast(join_results({offer.id, to_utf8(offer.source.directory.filename()),
                                         offer.source.stamp, offer.verify ? "yes" : ""}));
    own_share();
    const std::vector<std::string> failures = split_results(collect_results(*coordinator, {}));
    for (std::uint32_t rank = 1; rank < failures.size(); ++rank) {
      if (failures[rank].empty()) {
        helpers.insert(rank);
      } else if (helpers.size() + 1 == rank) { // only the first failure
        context.warn(
            text("rank 0 sends the shards of rank {}, which could not: {}", rank, failures[rank]));
      }
    }
    std::map<std::string, std::uint64_t> sent;
    for (const auto& [name, size_bytes] : format::object_sizes(offer.source.manifest)) {
      if (!helpers.contains(format::saving_rank(name, call.size))) continue;
      sent[name_in_copy(offer.id, name)] = size_bytes;
    }
    await_objects(*coordinator, call, offer.directory, *store::open(context, offer.directory),
                  std::move(sent));
    coordinator->prepare_outcome({});
    coordinator->conclude();
  });
  return helpers;
}

void follow_shared_copy(aio::Context& context, const CallId& call, const store::Place& from,
                        const store::Place& to) {
  const std::unique_ptr<Coordinator> coordinator = make_coordinator(context, call, "mirror");
  coordinator->attend([&] {
    const std::vector<std::string> offer = split_results(coordinator->await_broadcast());
    if (offer.size() != field_count || !format::from_hex(offer[copy_id])) {
      refuse("rank 0 is not copying, as this rank is");
    }
    std::string failure;
    try {
      transfer_share(context, *coordinator, call, from, to, offer);
    } catch (const Error& error) {
      if (error.kind() == ErrorKind::interrupted) throw;
      failure = error.what();
    }
    coordinator->report(collect_results(*coordinator, failure), {});
    coordinator->await_outcome();
  });
}

} // namespace dscheckpoint::checkpoint
