// A note board in a folder that all ranks can see.
#pragma once

#include "store/note_board.hpp"

namespace dscheckpoint::store {

std::unique_ptr<NoteBoard> make_folder_board(aio::Context& context, const Place& directory,
                                             const Call& call);

} // namespace dscheckpoint::store
