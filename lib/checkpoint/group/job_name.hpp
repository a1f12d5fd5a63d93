// How the ranks of a new group learn its job ID from rank 0, through a key-value store.
//
// The store may outlive a restart of the job, so any key that a rank finds there may be stale. Each
// rank therefore asks with a random nonce, and believes only the answer under that nonce. Rank 0
// keeps answering until every rank has confirmed under the new ID.
#pragma once

#include "checkpoint/group/call_id.hpp"

namespace dscheckpoint::checkpoint {

// For every rank but 0. Returns the ID, or throws if rank 0 does not answer within the timeout.
std::string ask_for_job_id(CallId call, const IoOptions& options);

// The first call of every rank under the new ID. Returns when all ranks have that ID.
void confirm_job_id(CallId call, const IoOptions& options);

} // namespace dscheckpoint::checkpoint
