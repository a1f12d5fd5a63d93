// Copying an object inside the server.
#include "store/s3/multipart.hpp"

#include "base/failure.hpp"
#include "base/numbers.hpp"

#include <future>

namespace dscheckpoint::store::s3 {
namespace {

// One request could copy 5 GiB, but parts are copied side by side, and each ends within seconds.
constexpr std::uint64_t most_single_copy_bytes = 256 << 20;
constexpr std::uint64_t least_copied_part_bytes = 64 << 20;
constexpr std::size_t most_copies_at_once = 16;

// Returns the parts in order, or nothing if the server cannot copy parts.
std::optional<std::vector<Part>> copy_parts(const S3Bucket& bucket, const Multipart& upload,
                                            const Headers& source, std::uint64_t size_bytes,
                                            Patience patience) {
  const std::uint64_t part_bytes =
      std::max(least_copied_part_bytes, bucket::part_bytes_for(size_bytes));
  std::vector<Part> parts(divide_up(size_bytes, part_bytes));
  std::atomic<std::size_t> next{0};
  std::atomic<bool> is_implemented{true};
  std::once_flag first_failure;
  std::exception_ptr failure;
  // A failure lets the running copies end: a part that lands after the abort would revive the
  // upload.
  const auto serve = [&](Patience own) {
    try {
      for (std::size_t index = next++; index < parts.size() && is_implemented; index = next++) {
        Headers headers = source;
        headers["x-amz-copy-source-range"] = text(
            "bytes={}-{}", index * part_bytes, std::min((index + 1) * part_bytes, size_bytes) - 1);
        std::optional<Part> part = upload.copy_part(index + 1, std::move(headers), own);
        if (!part) is_implemented = false;
        parts[index] = std::move(part).value_or(Part{});
      }
    } catch (const Error& error) {
      next = parts.size();
      if (error.kind() != ErrorKind::io) throw;
      std::call_once(first_failure, [&] { failure = std::current_exception(); });
    }
  };
  std::atomic<bool> stop{false};
  std::vector<std::future<void>> helpers; // their destructors wait, so `stop` is set first
  try {
    while (helpers.size() + 1 < std::min(parts.size(), most_copies_at_once)) {
      helpers.push_back(std::async(std::launch::async, serve, Patience{.stop = &stop}));
    }
    serve(patience);
    for (std::future<void>& helper : helpers) {
      while (helper.wait_for(aio::report_interval) != std::future_status::ready) {
        bucket.heed(patience);
      }
      helper.get();
    }
  } catch (...) {
    next = parts.size();
    stop = true;
    throw;
  }
  if (failure) std::rethrow_exception(failure);
  return is_implemented ? std::optional(std::move(parts)) : std::nullopt;
}

} // namespace

bool S3Bucket::copy(Bucket& from, const std::string& from_key, const Head& original,
                    const std::string& key, const std::string& note_key, Patience patience) {
  const Headers source{
      {"x-amz-copy-source", "/" + percent_encode(from.name() + "/" + from_key, true)},
      {"x-amz-copy-source-if-match", original.etag}};
  const auto is_gone = [&] {
    return from.head(from_key, 1, patience).value_or(Head{}).etag != original.etag;
  };
  try {
    if (original.size_bytes <= most_single_copy_bytes) {
      const Request request{.operation = "CopyObject",
                            .method = "PUT",
                            .key = key,
                            .headers = source,
                            .result = "CopyObjectResult",
                            .answers = {501}};
      if (send(request, patience).status != 501) return true;
    } else {
      Multipart multipart(*this, key, note_key);
      multipart.begin(Multipart::Source::server, patience);
      if (const auto parts = copy_parts(*this, multipart, source, original.size_bytes, patience)) {
        if (is_gone()) return false; // Ceph 16 ignores the condition, so parts could be mixed
        multipart.complete(*parts, original.size_bytes, patience);
        return true;
      }
    }
  } catch (const Error& error) {
    // For a missing or changed original, servers answer 400, 404 or 412.
    if (error.kind() == ErrorKind::io && client_.is_answering() && is_gone()) return false;
    throw;
  }
  return Bucket::copy(from, from_key, original, key, note_key, patience);
}

} // namespace dscheckpoint::store::s3
