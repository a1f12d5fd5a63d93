// The note board of ranks that share a key-value store.
#pragma once

#include "checkpoint/group/call_id.hpp"

namespace dscheckpoint::checkpoint {

std::unique_ptr<store::NoteBoard> make_key_value_board(aio::Context& context, const CallId& call);

} // namespace dscheckpoint::checkpoint
