#include "store/bucket/bucket.hpp"

#include "aio/system.hpp"
#include "aio/worker_group.hpp"
#include "base/failure.hpp"
#include "base/numbers.hpp"

#include <algorithm>

namespace dscheckpoint::store::bucket {
namespace {

std::chrono::milliseconds seconds_in(const char* name, double usual) {
  const double seconds = positive_setting(name, variable(name), usual);
  return std::chrono::milliseconds(static_cast<long>(1000 * seconds));
}

} // namespace

std::string variable(const char* name) { return aio::environment(name); }

double positive_setting(std::string_view name, const std::string& spelling, double usual) {
  if (spelling.empty()) return usual;
  double value = 0;
  const char* end = spelling.data() + spelling.size();
  if (parse_real(spelling, value).ptr != end || !(value >= 0.01 && value <= 1e6)) {
    refuse("{} is {}, and must be a number from 0.01 to 1000000", name, quote(spelling));
  }
  return value;
}

std::uint64_t part_bytes_for(std::uint64_t most_bytes) {
  return std::max<std::uint64_t>(8 << 20, round_up(divide_up(most_bytes, most_parts)));
}

Settings::Settings()
    : stall_timeout(seconds_in("DSCHECKPOINT_S3_TIMEOUT", 60)),
      lease(seconds_in("DSCHECKPOINT_S3_LEASE", 120)),
      single_writer(variable("DSCHECKPOINT_S3_SINGLE_WRITER") == "1") {}

bool Bucket::copy(Bucket& from, const std::string& from_key, const Head& original,
                  const std::string& key, const std::string& note_key, Patience patience) {
  constexpr std::uint64_t chunk_bytes = 8 << 20;
  const auto out = upload(key, note_key, {.most_bytes = original.size_bytes}, patience);
  std::vector<std::byte> chunk;
  for (std::uint64_t offset = 0; offset < original.size_bytes; offset += chunk.size()) {
    chunk.resize(std::min(chunk_bytes, original.size_bytes - offset));
    if (!from.read(from_key, original.etag, offset, chunk, patience)) return false;
    out->append(chunk);
  }
  out->finish();
  return true;
}

std::string Bucket::url_of(std::string_view key) const {
  return text("{}://{}/{}", scheme_, name_, key);
}

void Bucket::heed(Patience patience) const {
  if (patience.stop != nullptr) {
    if (*patience.stop) fail(ErrorKind::interrupted, "the request is no longer needed");
  } else if (patience.kind == Patience::Kind::usual) {
    // Context::poll() would look for other ranks' failures, with requests of its own.
    if (const auto* group = aio::WorkerGroup::of_this_thread(context_)) {
      return group->leave_if_stopping();
    }
    if (const auto& token = context_.options().cancellation) token->check();
  }
}

void Bucket::count_transfer(std::uint64_t written_bytes, std::uint64_t read_bytes) const {
  context_.record([&](Statistics& statistics) {
    ++statistics.transfers;
    statistics.bytes_written += written_bytes;
    statistics.bytes_read += read_bytes;
  });
}

// The random share keeps many ranks from coming back together.
Clock::duration Bucket::pause_after(unsigned attempts) {
  using std::chrono::milliseconds;
  const milliseconds longest =
      std::min(milliseconds(25 << std::min(attempts, 10U)), milliseconds(10'000));
  std::uint8_t share = 0;
  aio::fill_random(std::as_writable_bytes(std::span(&share, 1)));
  return longest - longest * share / 512;
}

void Bucket::refuse_conditions(std::string_view key, std::string_view how) const {
  throw Error(Fault{
      .cause = text("the server does not honour conditional writes ({}), so two saves could both "
                    "report success and destroy each other",
                    how),
      .operation = "PutObject",
      .path = url_of(key),
      .advice = "If only one job at a time writes there, set DSCHECKPOINT_S3_SINGLE_WRITER=1"});
}

} // namespace dscheckpoint::store::bucket
