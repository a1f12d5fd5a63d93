#include "checkpoint/save/save.hpp"

#include "base/failure.hpp"
#include "checkpoint/group/rendezvous.hpp"
#include "format/checksum.hpp"
#include "format/manifest.hpp"
#include "format/names.hpp"
#include "format/parity.hpp"
#include "format/part_merge.hpp"
#include "store/manifest.hpp"

#include <array>

namespace dscheckpoint {
namespace checkpoint {
namespace {

constexpr std::array outcome_fields{&SaveResult::tensor_count, &SaveResult::file_count,
                                    &SaveResult::shard_count,  &SaveResult::content_bytes,
                                    &SaveResult::stored_bytes, &SaveResult::reused_bytes};

std::string encode_outcome(const SaveResult& result) {
  json::Writer out;
  out.begin_array();
  for (const auto field : outcome_fields) out.whole(result.*field);
  return out.end_array().take();
}

SaveResult decode_outcome(const std::string& id, const std::string& body) {
  const json::Document document(body);
  const std::vector<json::Value> values = document.root().elements();
  if (values.size() != outcome_fields.size()) malformed("rank 0's verdict is not one of a save");
  SaveResult result{.id = id};
  for (std::size_t i = 0; i < values.size(); ++i) result.*outcome_fields[i] = values[i].whole();
  return result;
}

// Waits until rank 0 sees every shard of the manifest. The other ranks' shards are durable, but
// this machine may see them late, or may not share their folder at all.
void await_shards(Coordinator& coordinator, const CallId& call, store::Store& place,
                  const Manifest& manifest) {
  std::map<std::string, std::uint64_t> unseen = format::object_sizes(manifest);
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
  const std::string shard = name.substr(0, name.rfind('.')) + ".shard";
  throw Error(
      Fault{.kind = ErrorKind::incomplete,
            .cause = text("rank {} has written this shard, but rank 0 does not find it whole",
                          format::shard_number(shard).value_or(0) % call.size),
            .operation = "save",
            .path = to_utf8(call.directory / name),
            .advice = text("Check that nothing else removes files there. {}", caching_advice)});
}

// Waits until this rank sees rank 0's pending marker. Ranks that communicate through a key-value
// store have no other proof that they share the destination.
void await_marker(Coordinator& coordinator, const CallId& call, store::Store& place,
                  const std::string& id) {
  const std::string marker = format::marker_name(id, format::Role::pending);
  const auto is_there = [&] { return place.status(marker).has_value(); };
  if (coordinator.wait_for(is_there)) return;
  throw Error(Fault{.kind = ErrorKind::incomplete,
                    .cause = "rank 0 has begun its save, but this rank does not find it there",
                    .operation = "save",
                    .path = to_utf8(call.directory),
                    .advice = text("All ranks must name one folder on a shared file system, or "
                                   "one place in a bucket. {}",
                                   caching_advice)});
}

// Runs `work`. If it throws, tells the other ranks before the caller's transaction is rolled back,
// so that they stop adding files to the transaction.
template <class Work> SaveResult telling_first(Coordinator& coordinator, Work&& work) {
  try {
    return work();
  } catch (...) {
    coordinator.abort(std::current_exception());
    throw;
  }
}

} // namespace

Save::Save(const aio::Path& path, SaveOptions options)
    : call_(options.group.get(), path), options_(std::move(options)) {
  prepare([&] {
    aio::Context& context = context_.emplace(options_.io);
    call_.directory = store::locate(context, call_.directory);
    check_options(options_);
    if (call_.directory.is_local()) context.privacy().set_destination(call_.directory);
    if (!options_.base.empty()) options_.base = store::locate(context, options_.base);
  });
}

void Save::prepare(const std::function<void()>& work) {
  try {
    work();
  } catch (...) {
    if (!attended_.exchange(true)) {
      withdraw(call_, std::current_exception(), {.os = options_.io.os});
    }
    throw;
  }
}

// Reads the origins' permissions now, as a background save's origins may be gone when it writes.
void Save::add_origins(const Contents& contents) {
  if (contents.origins.empty() || !directory().is_local()) return;
  aio::Privacy& privacy = context().privacy();
  for (const aio::Path& origin : contents.origins) privacy.add_source(store::locate(origin));
  static_cast<void>(privacy.limit());
}

void Save::divide(Contents& contents) {
  add_origins(contents);
  if (!is_alone()) holdings_ = assign_replicas(context(), contents, call_.size);
}

SaveResult Save::run(const Contents& contents) {
  if (is_alone()) { // avoids copying the list of tensors
    add_origins(contents);
    return write(contents);
  }
  Contents own;
  prepare([&] { divide(own = contents); });
  return write(own);
}

SaveResult Save::write(const Contents& contents) {
  // A withdrawal has told the other ranks that this rank will not join. A lone process can go on.
  if (attended_.exchange(true) && !is_alone()) {
    fail(ErrorKind::interrupted, "the save was withdrawn");
  }
  return context().with_statistics([&] {
    const std::unique_ptr<Coordinator> coordinator = make_coordinator(context(), call_, "save");
    SaveResult result;
    coordinator->attend([&] {
      result = call_.rank == 0 ? lead(*coordinator, contents) : follow(*coordinator, contents);
    });
    result.seconds =
        std::chrono::duration<double>(std::chrono::steady_clock::now() - start_).count();
    return result;
  });
}

SaveResult Save::lead(Coordinator& coordinator, const Contents& contents) {
  ManifestBuilder builder(contents, holdings_ ? &holdings_->tensors : nullptr);
  if (duties_.before) duties_.before(context(), options_, {call_.job_id});
  has_base_ = !options_.base.empty();
  // Inherit the base's privacy, as a linked shard may hold blocks that the new state has dropped.
  if (has_base_)
    store::add_source_if_readable(context(), store::manifest_path(store::Place(options_.base)));
  const std::unique_ptr<store::Store> place = store::open(context(), directory());
  if (!call_.key_value_store) return transact(coordinator, *place, contents, builder);
  // With a key-value store, rank 0 must clean up after a failure. When the ranks communicate
  // through the destination itself, the last rank to leave does that.
  SaveResult result;
  place->with_place([&] {
    try {
      result = transact(coordinator, *place, contents, builder);
    } catch (...) {
      if (coordinator.await_departures())
        store::tidying(context(), [&] { store::commits(context(), directory())->clear_undone(); });
      throw;
    }
  });
  return result;
}

SaveResult Save::transact(Coordinator& coordinator, store::Store& place, const Contents& contents,
                          ManifestBuilder& builder) {
  // An overlapping save of the same step may commit at any time, even before this one begins.
  const auto may_replace = [&] {
    return options_.overwrite || (duties_.may_replace && duties_.may_replace());
  };
  const std::unique_ptr<store::Transaction> transaction =
      store::commits(context(), directory())->begin(call_, may_replace());
  const Destination destination{directory(), place, *transaction, call_};
  return telling_first(coordinator, [&] {
    for (const SealedItems& file : builder.sealed) {
      transaction->check_sealed_path(*file.path, may_replace());
    }
    coordinator.broadcast(transaction->id() +
                          (duties_.before ? to_utf8(options_.base.filename()) : ""));
    Written written = write_data(context(), destination, contents, builder, options_);
    written.manifest.run = options_.run;
    merge_parts(coordinator, place, written);
    if (duties_.amend) duties_.amend(written.manifest);

    const SaveResult result = stage(context(), destination, written, options_);
    coordinator.prepare_outcome(encode_outcome(result));
    coordinator.check();
    transaction->commit(may_replace());
    if (duties_.after) duties_.after(context());
    amending([&] { coordinator.conclude(); },
             [](Fault& fault) {
               fault.advice = "The new checkpoint was committed all the same, and is whole";
             });
    return result;
  });
}

void Save::merge_parts(Coordinator& coordinator, store::Store& place, Written& written) {
  if (!holdings_) return; // a lone process's manifest is already complete
  format::PartMerger merger;
  merger.add(0, {std::move(written.manifest), holdings_->claims});
  coordinator.gather([&](const format::Note& note) {
    format::Part part = format::decode_part(note.body);
    written.reused_bytes += part.reused_bytes;
    merger.add(note.rank, std::move(part));
  });
  written.manifest = merger.finish();
  await_shards(coordinator, call_, place, written.manifest);
}

SaveResult Save::follow(Coordinator& coordinator, const Contents& contents) {
  const Holdings& holdings = holdings_.value();
  ManifestBuilder builder(contents, &holdings.tensors);
  const std::string word = coordinator.await_broadcast();
  const std::string id = word.substr(0, format::id_digits);
  if (!format::from_hex(id)) refuse("rank 0 is not saving, as this rank is");
  if (word.size() > id.size()) {
    options_.base = directory().parent_path() / from_utf8(word.substr(id.size())).filename();
  }
  has_base_ = !options_.base.empty();
  const std::unique_ptr<store::Store> place = store::open(context(), directory());
  if (call_.key_value_store) await_marker(coordinator, call_, *place, id);
  const std::unique_ptr<store::Transaction> transaction =
      store::commits(context(), directory())->join(call_, id);
  const Destination destination{directory(), *place, *transaction, call_};
  return telling_first(coordinator, [&] {
    for (const SealedItems& file : builder.sealed) transaction->check_sealed_path(*file.path, true);
    const Written own = write_data(context(), destination, contents, builder, options_);
    transaction->persist();
    std::string part = format::encode_part(own.manifest, holdings.claims, own.reused_bytes);
    coordinator.check();
    transaction->hand_over();
    coordinator.report(std::move(part), {});
    return decode_outcome(id, coordinator.await_outcome());
  });
}

} // namespace checkpoint

SaveResult save(const Contents& contents, const std::filesystem::path& path,
                const SaveOptions& options) {
  return checkpoint::Save(path, options).run(contents);
}

} // namespace dscheckpoint
