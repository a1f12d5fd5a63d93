// Controls the stand-in for the CUDA driver, which has two GPUs. Their memory cannot be reached
// through its addresses, and work on a stream runs only when something waits for it.
#pragma once

#include <cstddef>
#include <cstdint>

struct CUstream_st;

#pragma GCC visibility push(default)
extern "C" {

// Forgets the counts, the violations, the failure, the skipped call and the limit on pins.
void stand_in_reset();
// Call number `number` from now on, counted from 0, fails and does nothing.
void stand_in_fail_call(std::uint64_t number);
const char* stand_in_failed_call(); // its name, or ""
// Calls of this function succeed and do nothing, as if the caller had left them out.
void stand_in_skip(const char* function);
// After `count` more buffers have been pinned, cuMemHostRegister answers with `result`.
void stand_in_limit_pins(std::uint64_t count, unsigned result);

// Of the calls of a function, or of "calls", "bytes to host", "bytes to device", "pageable bytes",
// "most in flight", or "contexts on 0" and "contexts on 1" that were retained.
std::uint64_t stand_in_count(const char* what);
std::uint64_t stand_in_live_objects(); // contexts, streams, events and pins not yet given back
const char* stand_in_violations();     // a line for each broken rule

// What the library's caller does through its own runtime.
void* stand_in_allocate(int device, std::size_t size_bytes);
CUstream_st* stand_in_make_stream(int device, bool capturing);
// Queues a kernel that writes these bytes.
void stand_in_launch(CUstream_st* stream, void* memory, const void* bytes, std::size_t size_bytes);
void stand_in_peek(const void* memory, void* out, std::size_t size_bytes); // waits for nothing
void stand_in_synchronize(); // runs all that is queued

} // extern "C"
#pragma GCC visibility pop
