#include "checkpoint/distributed/group_save.hpp"

#include "aio/location.hpp"
#include "base/failure.hpp"
#include "checkpoint/distributed/rendezvous.hpp"
#include "format/checksum.hpp"
#include "format/manifest.hpp"
#include "format/names.hpp"
#include "format/part_merge.hpp"

#include <array>

namespace dscheckpoint::checkpoint {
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

// The others' shards are durable, but this machine may see them late, or not share their folder.
void await_shards(Rendezvous& rendezvous, const Manifest& manifest) {
  const aio::Path& directory = rendezvous.turn().directory;
  auto shard = manifest.shards.begin();
  const auto all_there = [&] {
    for (; shard != manifest.shards.end(); ++shard) {
      const auto found = aio::status_if_present(rendezvous.context(), directory / shard->name);
      if (found && found->size_bytes == shard->size_bytes &&
          (!shard->parity ||
           aio::status_if_present(rendezvous.context(),
                                  directory / format::parity_name(shard->name)))) {
        continue;
      }
      aio::list_directory(rendezvous.context(), directory); // makes an NFS client look again
      return false;
    }
    return true;
  };
  if (rendezvous.wait_for(all_there, rendezvous.turn().timeout)) return;
  throw Error(
      Fault{.kind = ErrorKind::incomplete,
            .cause = text("rank {} has written this shard, but rank 0 does not find it whole",
                          format::shard_number(shard->name).value_or(0) % rendezvous.turn().size),
            .operation = "save",
            .path = to_utf8(directory / shard->name),
            .advice = text("Check that nothing else removes files there. {}", caching_advice)});
}

// The others stop before this rank removes its files, so that they write none behind its back.
template <class Work> SaveResult telling_first(Rendezvous& rendezvous, Work&& work) {
  try {
    return work();
  } catch (...) {
    rendezvous.give_up(std::current_exception());
    throw;
  }
}

} // namespace

GroupSave::GroupSave(const aio::Path& path, SaveOptions options, Duties duties)
    : call_(*options.group, path), options_(std::move(options)), duties_(std::move(duties)) {}

void GroupSave::withdrawing(const std::function<void()>& work) {
  try {
    work();
  } catch (...) {
    if (!attended_.exchange(true))
      withdraw(call_, std::current_exception(), {.os = options_.io.os});
    throw;
  }
}

void GroupSave::divide(Contents& contents) {
  aio::Context context(options_.io);
  check_options(options_);
  if (!options_.base.empty()) options_.base = aio::locate(options_.base);
  holdings_ = assign_replicas(context, contents, call_.size);
}

SaveResult GroupSave::run(Contents contents, SaveQueue* queue) {
  withdrawing([&] {
    if (queue != nullptr) queue->retire(true);
    divide(contents);
  });
  SaveResult result = write(contents);
  if (queue != nullptr) queue->throw_unnoticed();
  return result;
}

PendingSave GroupSave::start(SaveQueue& queue, Contents contents, const Deferred& deferred) {
  std::optional<PendingSave> pending;
  withdrawing([&] {
    divide(contents); // first, so that what other ranks write is not captured
    const auto work = [self = shared_from_this()](const Contents& all) { return self->write(all); };
    const auto rereads = [self = shared_from_this()] { return self->has_base_.load(); };
    pending = queue.add(std::move(contents), deferred,
                        {work, options_.io.threads, rereads, /*in_group=*/true});
  });
  try {
    queue.throw_unnoticed();
  } catch (...) {
    pending->fence(); // the caller gets no handle to do that with
    throw;
  }
  return *pending;
}

SaveResult GroupSave::write(const Contents& contents) {
  if (attended_.exchange(true)) fail(ErrorKind::interrupted, "the save was withdrawn");
  Rendezvous rendezvous(call_, options_.io, "save");
  return rendezvous.context().with_statistics([&] {
    SaveResult result;
    rendezvous.attend([&] {
      result = call_.rank == 0 ? lead(rendezvous, contents) : follow(rendezvous, contents);
    });
    return result;
  });
}

SaveResult GroupSave::lead(Rendezvous& rendezvous, const Contents& contents) {
  aio::Context& context = rendezvous.context();
  std::optional<RunRecord> run;
  if (duties_.before) run = duties_.before(context, options_, {call_.job_id});
  has_base_ = !options_.base.empty();
  ManifestBuilder builder(contents, &holdings_.tensors);
  Transaction transaction(context, call_, options_.overwrite);
  return telling_first(rendezvous, [&] {
    rendezvous.call(transaction.id() + (duties_.before ? to_utf8(options_.base.filename()) : ""));
    Written own = write_data(context, transaction, contents, builder, options_);
    own.manifest.run = run;
    format::PartMerger merger;
    merger.add(0, {std::move(own.manifest), holdings_.claims});
    std::uint64_t reused_bytes = own.reused_bytes;
    rendezvous.gather([&](const format::Note& note) {
      format::Part part = format::decode_part(note.body);
      reused_bytes += part.reused_bytes;
      merger.add(note.rank, std::move(part));
    });
    Written whole{merger.finish(), reused_bytes};
    await_shards(rendezvous, whole.manifest);

    const SaveResult result = stage(context, transaction, whole, options_);
    rendezvous.prepare_outcome(encode_outcome(result));
    rendezvous.look();
    duties_.commit(context, transaction);
    amending([&] { rendezvous.conclude(); },
             [](Fault& fault) {
               fault.advice = "The new checkpoint was committed all the same, and is whole";
             });
    return result;
  });
}

SaveResult GroupSave::follow(Rendezvous& rendezvous, const Contents& contents) {
  aio::Context& context = rendezvous.context();
  ManifestBuilder builder(contents, &holdings_.tensors);
  const std::string call = rendezvous.await_call();
  const std::string id = call.substr(0, format::id_digits);
  if (!format::from_hex(id)) refuse("rank 0 is not saving, as this rank is");
  if (call.size() > id.size()) {
    options_.base = call_.directory.parent_path() / from_utf8(call.substr(id.size())).filename();
  }
  has_base_ = !options_.base.empty();
  Transaction transaction(context, call_, id);
  return telling_first(rendezvous, [&] {
    const Written own = write_data(context, transaction, contents, builder, options_);
    aio::sync_directory(context, call_.directory);
    std::string part = format::encode_part(own.manifest, holdings_.claims, own.reused_bytes);
    rendezvous.look();
    transaction.hand_over(); // from here on rank 0 may commit, and only it can tell that it has not
    rendezvous.report(std::move(part));
    return decode_outcome(id, rendezvous.await_outcome());
  });
}

} // namespace dscheckpoint::checkpoint
