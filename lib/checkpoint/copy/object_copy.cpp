#include "checkpoint/copy/object_copy.hpp"

#include "base/failure.hpp"
#include "checkpoint/read/extent_index.hpp"
#include "checkpoint/read/shard_reader.hpp"
#include "checkpoint/write/sealed_output.hpp"
#include "format/names.hpp"
#include "format/parity.hpp"
#include "store/saves.hpp"

#include <algorithm>

namespace dscheckpoint::checkpoint {
namespace {

store::ReadHints hints_for(const CheckedObject& object) {
  return {.bulk = object.size_bytes % limits::page_bytes == 0, .from_storage = true};
}

} // namespace

std::string name_in_copy(const std::string& id, const std::string& name) {
  return id + name.substr(format::id_digits);
}

ObjectCopy::ObjectCopy(aio::Context& context, const store::Stored& source,
                       const store::Place& directory, store::Transaction& transaction, bool verify)
    : context_(context), source_(source), directory_(directory), transaction_(transaction),
      verify_(verify), place_(store::open(context, directory)) {
  for (const ShardInfo& shard : source.manifest.shards) {
    progress_.bytes_total += format::stored_bytes(shard);
  }
}

void ObjectCopy::find_leftovers() {
  for (const auto& save : store::list_saves(context_, directory_)) {
    for (const std::string& name : save.second.shards) {
      found_.emplace(name.substr(format::id_digits), name);
    }
  }
}

void ObjectCopy::copy_shard(std::size_t index) {
  amending(
      [&] {
        for (const CheckedObject& object : objects_of_shard(context_, source_, index)) {
          reuse(object) ? void(reused_bytes_ += object.size_bytes) : transfer(object);
          progress_.bytes_done += object.size_bytes;
        }
      },
      [&](Fault& fault) {
        if (fault.kind != ErrorKind::io) return;
        const Extent all{index, 0, limits::max_total_bytes};
        ExtentIndex extents(source_.manifest);
        extents.name_affected(all, fault);
        extents.name_indexed(context_, source_, all, fault);
      });
}

void ObjectCopy::check(const CheckedObject& object, const std::string& name) {
  const std::shared_ptr<store::Object> file = place_->open(name, hints_for(object));
  if (!file) throw Error(damage_in(directory_ / name, "it has just been removed"));
  read_checked(context_, object, *file, progress_, [](std::uint64_t /*offset*/, auto /*bytes*/) {});
}

bool ObjectCopy::reuse(const CheckedObject& object) {
  const auto [first, last] = found_.equal_range(object.name.substr(format::id_digits));
  const std::string name = new_name(object.name);
  return std::any_of(first, last, [&](const auto& candidate) {
    const auto status = place_->status(candidate.second);
    if (!status || !status->regular || status->size_bytes != object.size_bytes) return false;
    try {
      store::commits(context_, directory_)->check_clonable(candidate.second);
      check(object, candidate.second);
    } catch (const Error& error) {
      if (error.kind() == ErrorKind::io || error.kind() == ErrorKind::interrupted) throw;
      return false;
    }
    return transaction_.clone(directory_ / candidate.second, name);
  });
}

void ObjectCopy::transfer(const CheckedObject& object) {
  const std::shared_ptr<store::Object> from =
      object.sealed != nullptr
          ? open_recorded_sealed(context_, source_, *object.sealed, hints_for(object))
          : open_recorded(context_, source_, object.name, object.size_bytes, hints_for(object));
  SealedOutput out(context_, transaction_, new_name(object.name), object.size_bytes,
                   {.bulk = true, .most_bytes = object.size_bytes, .exact = true, .depth = 32});
  read_checked(context_, object, *from, progress_, std::bind_front(&SealedOutput::add, &out));
  out.finish_part(object.size_bytes);
  if (verify_) check(object, out.name());
}

} // namespace dscheckpoint::checkpoint
