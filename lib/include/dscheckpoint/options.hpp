// Settings that every operation takes, and the statistics that every operation returns.
#pragma once

#include "dscheckpoint/cancellation.hpp"

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace dscheckpoint {

namespace aio {
class Os;
class RateLimit;
} // namespace aio

// `automatic` falls back to `threads`. Any other choice is an error where it is unavailable.
enum class Backend { automatic, uring, threads, iocp };

std::string_view to_string(Backend backend);
std::optional<Backend> parse_backend(std::string_view name);

struct Progress {
  // "save", "load", "verify", "copy"
  // "compare"        hashing blocks, to find those that a base or another rank has too
  // "seal"           hashing the files that a seal will cover
  // "parity"         checking a parity file, or writing an XOR shard
  // "survey"         finding the sound pages of a damaged shard
  // "repair"         writing that shard anew
  // "list"           looking through, or rotating, the steps of a run in a bucket
  // "resume"         waiting for the other ranks to agree on a step
  // "mirror"         waiting for rank 0's uploads
  // "diff", "digest", "scan"  reading values to compare them, to hash them, or to find NaNs
  // "write", "read"  the raw transfers of the command `bench`
  // A later release may add more.
  std::string_view phase;
  std::uint64_t bytes_done = 0;
  std::uint64_t bytes_total = 0;
};

struct IoOptions {
  Backend backend = Backend::automatic;
  std::size_t block_size_bytes = std::size_t{1} << 20; // a multiple of 4096
  unsigned queue_depth = 0; // total transfers in flight; 0 means automatic
  unsigned threads = 0;     // worker threads; 0 means automatic
  bool direct_io = true;    // bypass the page cache where possible
  bool lock_memory = false; // keep the buffers out of swap
  bool batch_submit = true; // false: one system call per transfer
  bool overlap = true;      // false: a full queue empties completely before it is refilled

  // Called on the thread that runs the operation, about twenty times a second and once more just
  // before a result is committed. If the callback throws, the operation cleans up and rethrows.
  std::function<void(const Progress&)> on_progress;

  // The operating system to use; null means the real one. The type is not part of the public API.
  std::shared_ptr<aio::Os> os;

  std::shared_ptr<const CancellationToken> cancellation; // none if null

  // Set this if other processes on this machine are loading the same checkpoint. Whole tensors are
  // then read through the page cache, so that storage is read once. It is implied when the job's
  // launcher reports several ranks on this machine.
  bool shared_reads = false;

  std::shared_ptr<aio::RateLimit> rate_limit; // the type is not part of the public API

  // Restricts the operation's output to be no more readable than each of these files and folders.
  // The operation's own sources, and the files that it replaces, apply without being listed here.
  std::vector<std::filesystem::path> private_as;

  // Lets a Reader read ahead in the background when it is asked for one tensor after another.
  bool read_ahead = true;
};

struct Statistics {
  Backend backend = Backend::automatic; // the backend used; `automatic` if none was needed
  bool direct_io = false;               // every block bypassed the page cache
  bool memory_locked = false;
  std::uint64_t bytes_read = 0;
  std::uint64_t bytes_written = 0;
  std::uint64_t transfers = 0;
  std::uint64_t short_transfers = 0;  // moved fewer bytes than asked
  std::uint64_t retries = 0;          // repeated after EINTR, EAGAIN or their like
  std::vector<std::string> fallbacks; // what was unavailable, why, and what was done instead
  std::vector<std::string> warnings;  // harmless failures, such as an old file left behind
};

// The library's version, such as "0.2.0".
std::string_view version();

// Reads "4096", "4K", "1.5GiB" (powers of 1024) or "5GB" (powers of 1000).
std::uint64_t parse_size(std::string_view spelling);

} // namespace dscheckpoint
