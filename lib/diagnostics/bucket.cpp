#include "diagnostics/bucket.hpp"

#include "base/failure.hpp"
#include "base/numbers.hpp"
#include "diagnostics/timing.hpp"
#include "format/names.hpp"
#include "store/saves.hpp"

namespace dscheckpoint::diagnostics {
namespace {

double time_upload(aio::Context& context, store::ObjectWriter& out, std::uint64_t size_bytes,
                   const Pattern& pattern) {
  const aio::Buffer buffer(context.options().block_size_bytes);
  const Clock::time_point start = Clock::now();
  for (std::uint64_t at = 0; at < size_bytes; at += buffer.size()) {
    const std::span block =
        buffer.bytes().first(std::min<std::uint64_t>(buffer.size(), size_bytes - at));
    pattern.fill(at, block);
    out.append(block);
    context.report({"write", at, size_bytes});
  }
  out.finish();
  return seconds_since(start);
}

double time_download(aio::Context& context, store::Store& place, const std::string& name,
                     unsigned depth, const Pattern* expected) {
  const std::size_t block_bytes = context.options().block_size_bytes;
  const aio::Buffer wanted(block_bytes);
  const Clock::time_point start = Clock::now();
  const std::shared_ptr<store::Object> object = place.open(name, {.bulk = true});
  if (!object) fail(ErrorKind::io, "the object that was just written is missing");
  const std::uint64_t size_bytes = object->status().size_bytes;
  const std::unique_ptr<store::Channel> channel = place.make_channel(depth, block_bytes);
  for (std::uint64_t at = 0; at < size_bytes; at += block_bytes) {
    const std::size_t size = std::min<std::uint64_t>(block_bytes, size_bytes - at);
    channel->read(object, at, channel->acquire().first(size), [&, at, size](const auto& outcome) {
      if (outcome.fault) throw Error(*outcome.fault);
      if (expected == nullptr) return;
      expected->fill(at, wanted.bytes().first(size));
      if (std::memcmp(wanted.data(), outcome.bytes.data(), size) == 0) return;
      malformed("the server gave other bytes than it was sent, from offset {} on", at);
    });
    context.report({"read", at, size_bytes});
  }
  channel->drain();
  return seconds_since(start);
}

} // namespace

store::Place trial_place(const store::Place& url) {
  return url / (".dscheckpoint-" + store::new_id());
}

void measure_bucket(aio::Context& context, const Workload& workload, Throughput& out) {
  if (!workload.read_file.empty() || !workload.write_file.empty()) {
    refuse("in a bucket only a temporary object is measured; name no file to read or write");
  }
  const store::Place trial = trial_place(store::Place(workload.folder));
  const std::unique_ptr<store::Store> place = store::open(context, trial);
  const std::unique_ptr<store::Transaction> transaction =
      store::commits(context, trial)->begin({}, false);
  const std::string name = format::shard_name(transaction->id(), 0);
  const Pattern pattern(context.options().block_size_bytes);
  out.read_bytes = out.written_bytes =
      round_up(workload.write_bytes != 0 ? workload.write_bytes : usual_write_bytes);
  out.write_seconds = median_of(workload.loops, [&] {
    transaction->discard(name);
    const auto object = transaction->create(name, {.bulk = true, .most_bytes = out.written_bytes});
    return time_upload(context, *object, out.written_bytes, pattern);
  });
  const unsigned depth = out.settings.queue_depth;
  out.read_seconds = median_of(
      workload.loops, [&] { return time_download(context, *place, name, depth, nullptr); });
  if (workload.validate) time_download(context, *place, name, depth, &pattern);
}

} // namespace dscheckpoint::diagnostics
