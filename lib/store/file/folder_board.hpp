// A note board in a folder that all ranks can see.
// The ranks poll by listing the folder. Eight times per timeout they also look for each note by its
// name, in case a mount serves an old listing. File locks only let a later save decide whether the
// folder was abandoned. A wrong decision fails the running save, and harms no checkpoint.
#pragma once

#include "store/note_board.hpp"

namespace dscheckpoint::store {

std::unique_ptr<NoteBoard> make_folder_board(aio::Context& context, const Place& directory,
                                             const Call& call);

} // namespace dscheckpoint::store
