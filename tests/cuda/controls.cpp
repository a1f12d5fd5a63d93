#include "cuda/machine.hpp"
#include "cuda/stand_in.hpp"

#include <cstring>

namespace {

template <class Work> auto locked(Work work) {
  const std::lock_guard lock(stand_in::machine().mutex);
  return work(stand_in::machine());
}

CUdeviceptr address_of(const void* memory) { return reinterpret_cast<std::uintptr_t>(memory); }

} // namespace

using stand_in::Machine;

void stand_in_reset() {
  locked([](Machine& all) {
    all.counts.clear();
    all.failing_call = all.pins_left = UINT64_MAX;
    all.failed_call = all.skipped = all.violations = "";
  });
}

void stand_in_fail_call(std::uint64_t number) {
  locked([&](Machine& all) { all.failing_call = all.counts["calls"] + number; });
}

const char* stand_in_failed_call() {
  return locked([](Machine& all) { return all.failed_call.c_str(); });
}

void stand_in_skip(const char* function) {
  locked([&](Machine& all) { all.skipped = function; });
}

void stand_in_limit_pins(std::uint64_t count, unsigned result) {
  locked([&](Machine& all) {
    all.pins_left = count;
    all.pin_refusal = static_cast<CUresult>(result);
  });
}

std::uint64_t stand_in_count(const char* what) {
  return locked([&](Machine& all) { return all.counts[what]; });
}

std::uint64_t stand_in_live_objects() {
  return locked([](Machine& all) {
    return all.contexts[0].references + all.contexts[1].references + all.own_streams.size() +
           all.events.size() + all.pins.size();
  });
}

const char* stand_in_violations() {
  return locked([](Machine& all) { return all.violations.c_str(); });
}

void* stand_in_allocate(int device, std::size_t size_bytes) {
  return locked(
      [&](Machine& all) { return reinterpret_cast<void*>(all.allocate(device, size_bytes)); });
}

CUstream_st* stand_in_make_stream(int device, bool capturing) {
  return locked([&](Machine& all) {
    return &all.streams.emplace_back(CUstream_st{.device = device, .capturing = capturing});
  });
}

void stand_in_launch(CUstream_st* stream, void* memory, const void* bytes, std::size_t size_bytes) {
  locked([&](Machine& all) {
    const int device = all.allocation_of(address_of(memory), size_bytes).second.device;
    (stream == nullptr ? all.streams[device] : *stream)
        .queued.emplace_back([to = all.bytes_at(address_of(memory), size_bytes),
                              values = std::string(static_cast<const char*>(bytes), size_bytes)] {
          values.copy(to, values.size());
        });
  });
}

void stand_in_peek(const void* memory, void* out, std::size_t size_bytes) {
  locked([&](Machine& all) {
    std::memcpy(out, all.bytes_at(address_of(memory), size_bytes), size_bytes);
  });
}

void stand_in_synchronize() {
  locked([](Machine& all) {
    for (CUstream_st& stream : all.streams) stream.run_until(stream.end());
  });
}
