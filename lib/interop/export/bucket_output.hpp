// An export's files as objects in a bucket.
#pragma once

#include "interop/export/export.hpp"

namespace dscheckpoint::interop {

// A lone file appears whole or not at all. Several are first uploaded under hidden names. They then
// get their own, and the files by which a loader takes the folder for whole come last.
//
// `folder` is the prefix of the objects. If it is the output, it must be empty unless `overwrite`
// is set. `on_uploaded` is called after each file.
void upload_outputs(aio::Context& context, const Export& what, const store::Place& folder,
                    bool overwrite, const std::function<void(const OutputFile&)>& on_uploaded);

} // namespace dscheckpoint::interop
