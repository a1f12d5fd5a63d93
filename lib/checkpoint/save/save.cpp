#include "checkpoint/save/save.hpp"

#include "base/failure.hpp"
#include "checkpoint/group/visibility.hpp"
#include "format/checksum.hpp"
#include "format/manifest.hpp"
#include "format/parity.hpp"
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

// What rank 0 broadcasts once the plan is agreed.
struct Order {
  std::string id;
  bool is_indexed = false;
  std::string base; // the name of the folder that a Manager has chosen as the base

  [[nodiscard]] std::string encode() const {
    json::Writer out;
    out.begin_object().key("id").string(id).key("indexed").boolean(is_indexed);
    return out.key("base").string(base).end_object().take();
  }

  static Order decode(const std::string& body) {
    const json::Document document(body);
    const json::Value root = document.root();
    Order order{std::string(root.at("id").string()), root.at("indexed").boolean(),
                std::string(root.at("base").string())};
    if (!format::from_hex(order.id)) malformed("rank 0's word names no save");
    return order;
  }
};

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
    Plan plan = make_plan(coordinator, builder);
    const Order order{transaction->id(), plan.is_indexed(),
                      duties_.before ? to_utf8(options_.base.filename()) : ""};
    coordinator.broadcast(order.encode());
    Written written =
        write_data(context(), destination, contents, builder, options_, order.is_indexed);
    if (!is_alone()) { // a lone process's manifest is already complete
      format::PartMerger merger(std::move(plan.manifest));
      collect_parts(coordinator, merger, std::move(written), order.is_indexed);
      written = merger.finish(plan.has_twins);
      await_objects(coordinator, call_, directory(), place, format::object_sizes(written.manifest));
    }
    written.manifest.run = options_.run;
    if (duties_.amend) duties_.amend(written.manifest);

    const SaveResult result = stage(context(), destination, written, options_);
    coordinator.prepare_outcome(encode_outcome(result));
    coordinator.check();
    transaction->commit(may_replace());
    if (duties_.on_committed) duties_.on_committed(result);
    if (duties_.after) duties_.after(context());
    amending([&] { coordinator.conclude(); },
             [](Fault& fault) {
               fault.advice = "The new checkpoint was committed all the same, and is whole";
             });
    return result;
  });
}

Intent Save::intent_of(const ManifestBuilder& builder) {
  return {call_, builder.manifest, holdings_.value(),
          size_of_entries(context(), builder, options_)};
}

Plan Save::make_plan(Coordinator& coordinator, const ManifestBuilder& builder) {
  if (!is_alone()) {
    return lead_planning(coordinator, intent_of(builder), options_.most_listed_pieces);
  }
  format::ManifestSize size = size_of_entries(context(), builder, options_);
  size.add_notes(builder.manifest);
  size.add_tensors(builder.manifest);
  size.check();
  return {};
}

void Save::collect_parts(Coordinator& coordinator, format::PartMerger& merger, Written own,
                         bool is_indexed) const {
  merger.add(call_.rank, format::part_of(std::move(own), is_indexed));
  coordinator.gather(
      [&](const format::Note& note) { merger.add(note.rank, format::decode_part(note.body)); });
}

SaveResult Save::follow(Coordinator& coordinator, const Contents& contents) {
  ManifestBuilder builder(contents, &holdings_.value().tensors);
  follow_planning(coordinator, intent_of(builder));
  const Order order = Order::decode(coordinator.await_broadcast());
  const std::string& id = order.id;
  if (!order.base.empty()) {
    options_.base = directory().parent_path() / from_utf8(order.base).filename();
  }
  has_base_ = !options_.base.empty();
  const std::unique_ptr<store::Store> place = store::open(context(), directory());
  if (call_.key_value_store) await_marker(coordinator, directory(), *place, id);
  const std::unique_ptr<store::Transaction> transaction =
      store::commits(context(), directory())->join(call_, id);
  const Destination destination{directory(), *place, *transaction, call_};
  return telling_first(coordinator, [&] {
    for (const SealedItems& file : builder.sealed) transaction->check_sealed_path(*file.path, true);
    Written own = write_data(context(), destination, contents, builder, options_, order.is_indexed);
    transaction->persist();
    format::PartMerger merger;
    collect_parts(coordinator, merger, std::move(own), order.is_indexed);
    std::string part = format::encode_part(merger.take());
    coordinator.check();
    transaction->hand_over();
    coordinator.report(std::move(part), {});
    const SaveResult result = decode_outcome(id, coordinator.await_outcome());
    if (duties_.on_committed) duties_.on_committed(result);
    return result;
  });
}

} // namespace checkpoint

SaveResult save(const Contents& contents, const std::filesystem::path& path,
                const SaveOptions& options) {
  return checkpoint::Save(path, options).run(contents);
}

} // namespace dscheckpoint
