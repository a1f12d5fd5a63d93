// The note board of the memory store.
#pragma once

#include "store/note_board.hpp"

namespace dscheckpoint::testing {

std::unique_ptr<store::NoteBoard> make_memory_board(const store::Path& path,
                                                    const store::Call& call);

} // namespace dscheckpoint::testing
