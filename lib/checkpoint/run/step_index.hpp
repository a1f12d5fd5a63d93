// The index of a run in a bucket: one object that sums up its older steps, so that a resume or a
// save need not send requests for each of them.
//
// It is only a hint. The listing says which steps exist, and a step is examined before it is
// resumed, deleted or relied on. Whoever writes to a name that the index has removes it first.
#pragma once

#include "checkpoint/run/run_folder.hpp"

namespace dscheckpoint::checkpoint {

// Empty if there is no index, or it is damaged.
std::map<std::uint64_t, Step> read_index(aio::Context& context, const RunFolder& folder,
                                         const RunFolder::Names& names);
// `steps` are in the order of saving. A folder on a disk, and a run of few steps, get no index.
void write_index(aio::Context& context, const RunFolder& folder, RunFolder::Names& names,
                 std::vector<const Step*> steps);
void remove_index(aio::Context& context, const RunFolder& folder, RunFolder::Names& names);

} // namespace dscheckpoint::checkpoint
