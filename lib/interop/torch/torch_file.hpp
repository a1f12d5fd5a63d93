// What torch.save writes: storages, and a pickle that describes tensors as views of them.
#pragma once

#include "interop/import/array_view.hpp"
#include "interop/torch/pickle.hpp"
#include "interop/zip/zip.hpp"

#include <unordered_map>
#include <unordered_set>

namespace dscheckpoint::torch {

// The pickled number that starts a file of the format before torch 1.6, after the protocol.
inline constexpr std::string_view legacy_magic = "\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19";
// The same number in pickle protocols 0 and 1, with which such a file then starts.
inline constexpr std::string_view legacy_magic_text = "L119547037146038801333356L\n";

// The entries of an archive, by their names below its one folder.
class Records {
public:
  explicit Records(const std::vector<zip::Entry>& entries); // which must outlive it

  [[nodiscard]] std::optional<std::size_t> find(std::string_view name) const;
  [[nodiscard]] std::size_t storage(std::string_view key) const; // throws if it is missing

private:
  std::unordered_map<std::string_view, std::size_t> indices_;
};

// False for a file saved after set_crc32_options(False), where every CRC is zero.
bool has_crcs(const std::vector<zip::Entry>& entries);

struct Storage {
  std::string_view key;
  std::string_view device;
  std::string_view type;      // "FloatStorage"
  std::optional<DType> dtype; // none if it is quantised
  std::uint64_t element_bytes = 0;
  std::uint64_t size_bytes = 0;
  std::uint64_t view_offset = 0; // in elements; before torch 0.4 a storage could view another
};

// Throws ErrorKind::usage for an ID that is not a storage's.
Storage parse_storage(const pickle::Value& persistent_id);

void check_storage_size(std::string_view key, std::uint64_t needed_bytes, std::uint64_t size_bytes);

struct Tensor {
  Storage storage;
  DType dtype = DType::u8;
  interop::ArrayView view;
  bool conjugate = false;
  bool negate = false;
  bool requires_grad = false;
  bool parameter = false;
  const pickle::Value* attributes = nullptr; // its __dict__, if that has any
};

// What remains of a pickled tensor of any kind without the calls that wrap it, which make it a
// Parameter, or give it a subclass or attributes.
struct Unwrapped {
  pickle::Value call;                          // such as that of _rebuild_tensor_v2
  std::string_view class_name;                 // empty for torch.Tensor
  const pickle::Value* state = nullptr;        // null if it is None or empty
  std::optional<bool> parameter_requires_grad; // set for a Parameter
};

// None if `value` is no call of one of torch's functions that rebuild a tensor.
std::optional<Unwrapped> unwrap_tensor(const pickle::Value& value);

// None unless `value` is a dense torch.Tensor or Parameter. Throws ErrorKind::usage for a dtype
// that the format lacks.
std::optional<Tensor> parse_tensor(const pickle::Value& value);

// The dense tensor that `call` makes, or for _rebuild_qtensor that of its integers. None for any
// other call.
std::optional<Tensor> parse_dense_call(const pickle::Value& call);

// Whether it names a dtype, as "torch.float32" does.
bool is_dtype_name(std::string_view global);
std::optional<DType> dtype_named(std::string_view global); // none if the format lacks it

struct TypeNames {
  std::string_view dtype;   // "torch.float32"
  std::string_view storage; // "FloatStorage"; empty for a dtype that uses UntypedStorage
};
std::optional<TypeNames> names_of(DType dtype); // none if torch lacks it

// The keys and values of a dict or OrderedDict, in turn. Null for anything else.
const std::vector<pickle::Value*>* dictionary_items(const pickle::Value& value);

struct StorageUse {
  std::string name; // dotted
  std::string_view key;
  std::uint64_t reach_bytes = 0;
  const pickle::Value* value = nullptr; // a dense tensor, or else a bare storage
};

// The tensors anywhere in a pickle, inside classes that we cannot represent too.
std::vector<StorageUse> survey(const pickle::Value& root);
// The same, without what is in `visited`, to which it adds. A root that is a tensor has no name.
std::vector<StorageUse> survey(const pickle::Value& root,
                               std::unordered_set<const pickle::Value*>& visited);
Tensor tensor_of(const StorageUse& use); // a bare storage is one of a single dimension

} // namespace dscheckpoint::torch
