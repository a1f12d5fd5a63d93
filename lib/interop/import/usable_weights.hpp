// Refusing output that would pass for a model's weights without being them.
#pragma once

#include "dscheckpoint/save.hpp"
#include "interop/export/export_plan.hpp"

namespace dscheckpoint::interop {

// Throws ErrorKind::usage if the converted state holds the empty placeholders that DeepSpeed ZeRO-3
// and FSDP leave in place of partitioned parameters.
void refuse_placeholders(const Contents& contents);

// Throws ErrorKind::usage if the plan's new files would hold tensors that are of no use without the
// state: placeholders, the parts of a sparse or quantised tensor, or one rank's part of a model.
void refuse_unusable_export(const Manifest& manifest, const ExportPlan& plan);
// The same for these tensors of the manifest. Without its metadata, a GGUF tensor loses its type.
void refuse_unusable_tensors(const Manifest& manifest, std::span<const TensorInfo* const> written,
                             bool keeps_metadata);

} // namespace dscheckpoint::interop
