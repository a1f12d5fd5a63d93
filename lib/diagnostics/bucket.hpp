// What `doctor` and `bench` do in a store that is no folder.
#pragma once

#include "diagnostics/throughput.hpp"
#include "store/registry.hpp"

namespace dscheckpoint::diagnostics {

store::Place trial_place(const store::Place& url); // a new one below it

// Writes and reads an object of a save that is never committed.
void measure_bucket(aio::Context& context, const Workload& workload, Throughput& out);

} // namespace dscheckpoint::diagnostics
