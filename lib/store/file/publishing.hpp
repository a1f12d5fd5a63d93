// Moving sealed files between their own names and their paths. Readers take either, so a checkpoint
// is whole at every moment. Other programs find the files of one save, or lack some: never a mix.
#pragma once

#include "store/manifest.hpp"

namespace dscheckpoint::store {

// Refuses a path that is a folder or lies below something that is none, and without `replace` one
// that is taken.
void check_publishable(aio::Context& context, const Place& directory, std::string_view path,
                       bool replace);

// Both are durable when they return, and go on where an earlier call was cut short.
void publish_files(aio::Context& context, const Place& directory, const Manifest& manifest);
void retract_files(aio::Context& context, const Place& directory, const Manifest& manifest);

} // namespace dscheckpoint::store
