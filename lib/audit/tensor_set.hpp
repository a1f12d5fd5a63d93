// The tensors of a checkpoint in any format, as ranges of row-major bytes.
#pragma once

#include "aio/context.hpp"
#include "dscheckpoint/manifest.hpp"
#include "interop/import/foreign_reader.hpp"

namespace dscheckpoint::auditing {

// A context whose many reads can show as one stretch of progress.
struct Session {
  explicit Session(const IoOptions& options);

  std::optional<Progress> overall; // while it is set, it is reported in place of a read's own
  aio::Context context;
};

struct TensorRange {
  std::size_t tensor; // not an alias
  std::uint64_t offset;
  std::span<std::byte> out;
};

class TensorSet {
public:
  virtual ~TensorSet() = default;

  [[nodiscard]] virtual std::string_view format() const = 0;
  [[nodiscard]] virtual const Manifest& manifest() const = 0;
  [[nodiscard]] virtual Manifest take_manifest() = 0; // the last call
  virtual void read(std::span<const TensorRange> ranges) = 0;
  // Whether one pass over the storage meets that tensor's bytes roughly in their order.
  [[nodiscard]] virtual bool can_stream(std::size_t /*tensor*/) const { return false; }
  virtual void stream(const std::vector<std::pair<std::size_t, Target>>& /*tensors*/) {}
  // Nothing that was read may be trusted until this has returned.
  virtual void confirm() const = 0;

  [[nodiscard]] const std::vector<TensorInfo>& tensors() const { return manifest().tensors; }
  // The tensor that holds this one's bytes.
  [[nodiscard]] std::size_t holder(std::size_t tensor) const {
    return tensors()[tensor].alias_of.value_or(tensor);
  }
  [[nodiscard]] std::uint64_t size_bytes(std::size_t tensor) const {
    return byte_size(tensors()[tensor].dtype, tensors()[tensor].shape);
  }
};

// The other program's tensors that `path` stands for: a file, a folder of safetensors files, or the
// torch weights in a model's folder. None for any other folder, which is taken for a checkpoint.
std::optional<interop::ForeignPath> find_foreign(aio::Context& context, const aio::Path& path);

// Opens those, or one of our checkpoints.
std::unique_ptr<TensorSet> open_tensors(aio::Context& context, const aio::Path& path);
std::unique_ptr<TensorSet> open_tensors(aio::Context& context, const aio::Path& file,
                                        interop::ForeignKind kind);

// A fingerprint or a comparison of nothing would make any two such checkpoints look alike.
[[noreturn]] void refuse_no_tensors(const aio::Path& path, std::string_view operation);

} // namespace dscheckpoint::auditing
