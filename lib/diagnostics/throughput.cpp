#include "diagnostics/throughput.hpp"

#include "aio/channel.hpp"
#include "aio/location.hpp"
#include "aio/paths.hpp"
#include "aio/system.hpp"
#include "aio/worker_group.hpp"
#include "base/failure.hpp"
#include "base/numbers.hpp"
#include "device/allocation.hpp"
#include "diagnostics/bucket.hpp"
#include "diagnostics/timing.hpp"
#include "dscheckpoint/cuda.hpp"
#include "store/file/workspace.hpp"

#include <algorithm>
#include <cstring>
#include <set>

namespace dscheckpoint::diagnostics {
namespace {

using Check = std::function<void(std::uint64_t offset, std::span<const std::byte>)>;
using Fill = std::function<void(std::uint64_t offset, std::span<std::byte>)>;

// A file's worth of GPU memory.
struct GpuMemory {
  explicit GpuMemory(std::uint64_t size_bytes) : allocation(0, size_bytes) {
    const cuda::Transfers transfers(0, nullptr);
    read = std::bind_front(&Data::read, transfers.data(allocation.data(), size_bytes));
    write = std::bind_front(&Target::write, transfers.target(allocation.data(), size_bytes));
  }

  device::Allocation allocation;
  Fill read;
  Check write;
};

// Moves the whole pages of a file, each worker taking the next block.
void sweep_file(aio::Context& context, const std::shared_ptr<aio::File>& file,
                std::uint64_t size_bytes, const Fill& to_write, const Check& check) {
  const std::size_t block_bytes = context.options().block_size_bytes;
  const auto staffing = context.staffing(divide_up(size_bytes, block_bytes), block_bytes);
  const auto direction = to_write != nullptr ? aio::Direction::write : aio::Direction::read;
  aio::WorkerGroup group(context, to_write != nullptr ? "write" : "read", size_bytes);
  aio::WorkerGroup::Tickets blocks(group, divide_up(size_bytes, block_bytes));
  group.run(staffing.workers, [&](unsigned /*worker*/) {
    aio::Channel channel(context, staffing.depth, block_bytes);
    while (const std::optional<std::uint64_t> number = blocks.take()) {
      const std::uint64_t at = *number * block_bytes;
      const std::span block =
          channel.acquire().first(std::min<std::uint64_t>(block_bytes, size_bytes - at));
      if (to_write != nullptr) to_write(at, block);
      channel.start(file, direction, at, block, [&, at](const aio::Transfer& done) {
        if (done.fault()) return group.fail(*done.fault());
        if (check) check(at, done.bytes());
        group.advance(done.bytes().size());
      });
    }
    channel.drain();
  });
}

double time_write(aio::Context& context, const aio::Path& path, std::uint64_t size_bytes,
                  const Fill& fill) {
  const Clock::time_point start = Clock::now();
  const auto file =
      std::make_shared<aio::File>(context, path, aio::Access::create, aio::Caching::direct);
  file->reserve(size_bytes, true);
  sweep_file(context, file, size_bytes, fill, {});
  file->sync();
  file->close();
  return seconds_since(start);
}

double time_read(aio::Context& context, const aio::Path& path, std::uint64_t size_bytes,
                 const Check& check = {}) {
  const auto file =
      std::make_shared<aio::File>(context, path, aio::Access::read, aio::Caching::direct);
  file->drop_cache();
  const Clock::time_point start = Clock::now();
  sweep_file(context, file, size_bytes, nullptr, check);
  return seconds_since(start);
}

// Reads the file again, untimed, and compares it with what `expect` says is there.
void validate(aio::Context& context, const aio::Path& path, std::uint64_t size_bytes,
              const Fill& expect) {
  time_read(context, path, size_bytes, [&](std::uint64_t offset, std::span<const std::byte> found) {
    std::vector<std::byte> expected(found.size());
    expect(offset, expected);
    if (std::memcmp(found.data(), expected.data(), found.size()) == 0) return;
    throw Error(Fault{.kind = ErrorKind::damaged,
                      .cause = "the engine read other bytes than expected",
                      .operation = "validate",
                      .path = to_utf8(path),
                      .offset = offset,
                      .advice = "Unless the file was changed meanwhile, check the storage"});
  });
}

void measure_reading(aio::Context& context, const aio::Path& path, const Workload& workload,
                     Throughput& out) {
  const aio::FileStatus status = aio::path_status(context, path);
  out.read_bytes = round_down(status.size_bytes);
  if (status.type != aio::FileType::regular || out.read_bytes == 0) {
    refuse("{} is not a regular file of at least 4096 bytes", to_utf8(path));
  }
  std::optional<GpuMemory> gpu;
  const Check keep = workload.gpu ? gpu.emplace(out.read_bytes).write : Check();
  out.read_seconds =
      median_of(workload.loops, [&] { return time_read(context, path, out.read_bytes, keep); });
  if (gpu && workload.validate) validate(context, path, out.read_bytes, gpu->read);
}

double time_writes(aio::Context& context, const aio::Path& path, const Workload& workload,
                   std::uint64_t size_bytes, const Fill& pattern) {
  std::optional<GpuMemory> gpu;
  if (workload.gpu) {
    gpu.emplace(size_bytes);
    const aio::Buffer block(context.options().block_size_bytes);
    for (std::uint64_t at = 0; at < size_bytes; at += block.size()) {
      const std::span part =
          block.bytes().first(std::min<std::size_t>(block.size(), size_bytes - at));
      pattern(at, part);
      gpu->write(at, part);
    }
  }
  return median_of(workload.loops, [&] {
    aio::discard_file(context, path);
    return time_write(context, path, size_bytes, gpu ? gpu->read : pattern);
  });
}

// The file is written in a workspace, so a failure or a kill harms no file of that name.
void measure_writing(aio::Context& context, const Workload& workload, Throughput& out) {
  const aio::Path& kept = workload.write_file;
  const auto taken = kept.empty() ? std::nullopt : aio::status_if_present(context, kept);
  if (taken && (!workload.overwrite || taken->type != aio::FileType::regular)) {
    throw Error(Fault{.kind = ErrorKind::exists,
                      .cause = "it already exists",
                      .path = to_utf8(kept),
                      .advice = "Choose another file, or ask to overwrite a regular one"});
  }
  const aio::Path home = kept.empty() ? workload.folder : aio::parent_directory(kept);
  aio::path_status(context, home);
  store::clear_abandoned_workspaces(context, home);
  const store::Workspace workspace(context, home);
  const aio::Path path = workspace.path() / "data";
  const Fill pattern = std::bind_front(&Pattern::fill, Pattern(context.options().block_size_bytes));
  out.written_bytes =
      round_up(workload.write_bytes != 0 ? workload.write_bytes : usual_write_bytes);
  out.write_seconds = time_writes(context, path, workload, out.written_bytes, pattern);
  if (workload.read_file.empty()) measure_reading(context, path, workload, out);
  if (workload.validate) validate(context, path, out.written_bytes, pattern);
  if (kept.empty()) return;
  aio::rename_checked(context, path, kept, workload.overwrite);
  aio::sync_directory(context, home);
}

} // namespace

Throughput measure(Workload workload, const IoOptions& options) {
  if (workload.loops == 0) refuse("the number of loops must be at least 1");
  check_limit("the number of loops", workload.loops, 1'000'000);
  aio::Context context(options);
  if (!workload.folder.empty()) workload.folder = store::locate(context, workload.folder);
  for (aio::Path* path : {&workload.read_file, &workload.write_file}) {
    if (!path->empty()) *path = aio::locate(context, *path);
  }
  return context.with_statistics([&] {
    Throughput out{.settings = options};
    const auto staffing = context.staffing(UINT32_MAX, options.block_size_bytes);
    out.settings.threads = staffing.workers;
    out.settings.queue_depth = staffing.workers * staffing.depth;
    if (!store::Place(workload.folder).is_local()) {
      if (workload.gpu) refuse("a GPU is measured with a folder, not with a bucket");
      measure_bucket(context, workload, out);
      return out;
    }
    const aio::Path& source = workload.read_file;
    if (source.empty() || !workload.write_file.empty() || workload.write_bytes != 0) {
      measure_writing(context, workload, out);
    }
    if (!source.empty()) measure_reading(context, source, workload, out);
    if (!source.empty() && workload.validate) {
      aio::File plain(context, source, aio::Access::read);
      validate(context, source, out.read_bytes, std::bind_front(&aio::File::read, &plain));
    }
    return out;
  });
}

Throughput tune(const Workload& workload, const IoOptions& options,
                const std::function<void(const Throughput&)>& on_result) {
  Workload each = workload;
  if (each.write_bytes == 0 && each.read_file.empty()) each.write_bytes = std::uint64_t{512} << 20;
  Throughput best = measure(each, options);
  on_result(best);
  each.overwrite = true; // a file to keep is by now our own
  const auto vary = [&](auto IoOptions::*setting, const auto& values) {
    const IoOptions start = best.settings;
    for (const auto value : values) {
      if (value == start.*setting) continue;
      IoOptions settings = start;
      settings.*setting = value;
      const Throughput result = measure(each, settings);
      on_result(result);
      // A setting has to win clearly, as a disk's speed drifts from run to run.
      constexpr double margin = 0.95;
      if (result.write_seconds + result.read_seconds <
          margin * (best.write_seconds + best.read_seconds)) {
        best = result;
      }
    }
  };
  vary(&IoOptions::block_size_bytes, std::set<std::size_t>{256U << 10U, 1U << 20U, 4U << 20U});
  vary(&IoOptions::queue_depth, std::set<unsigned>{8, 16, 32, 64, 128});
  vary(&IoOptions::threads, std::set<unsigned>{1, 2, 4, std::min(aio::usable_cores(), 32U)});
  return best;
}

} // namespace dscheckpoint::diagnostics
