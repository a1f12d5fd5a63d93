// The index of a run in a bucket is one object that summarises the older steps, so that a resume or
// a save need not send requests for each of them. Its entries are only hints: the listing says
// which steps exist, and a step is examined before it is resumed, deleted or relied on. A writer
// must remove the index before it writes to a step that the index lists.
#pragma once

#include "checkpoint/run/run_folder.hpp"

namespace dscheckpoint::checkpoint {

// Returns the hints by step number, or none if the index is missing or damaged.
std::map<std::uint64_t, Step> read_index(aio::Context& context, const RunFolder& folder,
                                         const RunFolder::Names& names);
// `steps` are in the order of saving. A folder on a disk, and a run of few steps, get no index.
void write_index(aio::Context& context, const RunFolder& folder, RunFolder::Names& names,
                 std::vector<const Step*> steps);
void remove_index(aio::Context& context, const RunFolder& folder, RunFolder::Names& names);

} // namespace dscheckpoint::checkpoint
