// convert() and average(): from any format that can be read to any that can be written.
#include "base/failure.hpp"
#include "checkpoint/derive/derived_set.hpp"
#include "checkpoint/save/save.hpp"
#include "interop/conversion/changes.hpp"
#include "interop/conversion/pretrained.hpp"
#include "interop/conversion/torch_export.hpp"
#include "interop/conversion/zero.hpp"
#include "interop/export/destination_check.hpp"

#include <cmath>

namespace dscheckpoint {
namespace interop {
namespace {

// A folder under such a name is a checkpoint that dscheckpoint.torch.save() has written.
bool names_torch_file(const aio::Path& destination, const IoOptions& io) {
  const std::string extension = to_utf8(destination.extension());
  if (extension != ".pt" && extension != ".pth" && extension != ".bin") return false;
  aio::Context context(io);
  const store::Place place = store::locate(context, destination);
  const auto status = place.is_local() ? aio::status_if_present(context, place) : std::nullopt;
  return !status || status->type != aio::FileType::directory;
}

void check_conversion(const aio::Path& destination, const ConvertOptions& options,
                      bool is_average) {
  const ExportOptions& output = options.output;
  const DType dtype = options.dtype.value_or(DType::f32);
  if (dtype != DType::bf16 && dtype != DType::f16 && dtype != DType::f32) {
    refuse("the dtype must be BF16, F16 or F32, not {}", to_string(dtype));
  }
  const bool changes_values =
      is_average || options.dtype || !output.only.empty() || !output.strip_prefix.empty();
  if (options.layout == Layout::native && changes_values) {
    refuse("a native checkpoint has the values as they were saved, so they cannot be selected, "
           "renamed, cast or averaged");
  }
  if (options.layout != Layout::by_name && names_one_file(destination)) {
    refuse("{} names a file of tensors, but the output is {}",
           quote(to_utf8(destination.filename())),
           options.layout == Layout::native ? "a framework's checkpoint" : "a folder");
  }
  if (options.layout != Layout::pretrained && !options.config_from.empty()) {
    refuse("a config is taken only into a folder for from_pretrained");
  }
  if (options.layout != Layout::pretrained && !names_one_file(destination) &&
      output.max_file_size_bytes > 0) {
    refuse("only .safetensors files can be split");
  }
}

// Returns a weight for each source. The largest is below 2, so that no sum overflows for their
// sake.
std::vector<double> checked_weights(std::vector<double> weights, std::size_t count) {
  if (weights.empty()) weights.assign(count, 1);
  if (weights.size() != count)
    refuse("{} were given for {}", counted(weights.size(), "weight"), counted(count, "source"));
  for (const double weight : weights) {
    if (!std::isfinite(weight) || weight < 0)
      refuse("the weight {} is negative, or not finite", weight);
  }
  const double largest = std::ranges::max(weights);
  if (largest == 0) refuse("all weights are 0");
  for (double& weight : weights) weight = std::ldexp(weight, -std::ilogb(largest));
  return weights;
}

// A file of tensors has no containers, so a pattern that names one is made to match its tensors.
void open_containers(std::vector<std::string>& only, const Derivation& derivation) {
  checkpoint::PatternSet patterns(only);
  std::vector<std::string> wider = only;
  for (std::string& pattern : wider) pattern += ".*";
  checkpoint::PatternSet inner(wider);
  for (const DerivedTensor& tensor : derivation.tensors) {
    patterns.match(tensor.name);
    inner.match(tensor.name);
  }
  for (std::size_t i = 0; i < only.size(); ++i) {
    if (!patterns.has_matched(only[i]) && inner.has_matched(wider[i])) only[i] = wider[i];
  }
}

class Converter {
public:
  Converter(const std::vector<aio::Path>& sources, const aio::Path& destination,
            const AverageOptions& options)
      : sources_(sources), destination_(destination), options_(options.conversion),
        average_(options) {}

  ExportResult run() {
    const bool is_checkpoint = options_.layout == Layout::by_name &&
                               !names_one_file(destination_) &&
                               !names_torch_file(destination_, options_.output.io);
    ExportResult result =
        is_checkpoint ? save()
                      : write_export(destination_, options_.output, [&](aio::Context& context) {
                          find_all(context);
                          Export what = plan(context);
                          what.sources.clear();
                          for (const Origin& origin : origins_)
                            what.sources.push_back(origin.chosen());
                          return what;
                        });
    for (const Origin& origin : origins_) result.sources.push_back(origin.chosen());
    return result;
  }

private:
  [[nodiscard]] Unknown unknown() const {
    return options_.skip_unknown ? Unknown::opaque : Unknown::refused;
  }

  void find_all(aio::Context& context) {
    for (const aio::Path& source : sources_) {
      for (Origin& origin : find_origins(context, source, options_.step, average_.last,
                                         options_.layout == Layout::native))
        origins_.push_back(std::move(origin));
    }
    weights_ = checked_weights(average_.weights, origins_.size());
    const store::Place target = store::locate(context, destination_);
    const auto status = target.is_local() ? aio::status_if_present(context, target) : std::nullopt;
    const auto check = [&](const store::Place& source) {
      const auto own =
          status && source.is_local() ? aio::status_if_present(context, source) : std::nullopt;
      const bool is_folder =
          !status || status->type == aio::FileType::directory; // a file has its own check
      if (is_folder && (store::key_of(source) == store::key_of(target) ||
                        (own && aio::same_file(*own, *status)))) {
        refuse("{} is both a source and the destination; choose another path", to_utf8(target));
      }
    };
    for (const aio::Path& source : sources_) check(store::locate(context, source));
    for (const Origin& origin : origins_) check(origin.chosen());
  }

  // `only` is for tensors that are selected later.
  Derivation combine(aio::Context& context,
                     const std::function<Derivation(const Origin&)>& open_one,
                     const std::vector<std::string>& only = {}) const {
    std::vector<Derivation> all;
    all.reserve(origins_.size());
    for (const Origin& origin : origins_) all.push_back(open_one(origin));
    Derivation out =
        all.size() == 1 ? std::move(all.front()) : mean_of(context, std::move(all), weights_, only);
    if (options_.dtype) cast(out, *options_.dtype);
    return out;
  }

  Derivation whole_state(aio::Context& context) const {
    return combine(context, [&](const Origin& origin) {
      Derivation derivation = derive_consolidated(context, origin, unknown());
      select_values(derivation, options_.output.only, options_.output.strip_prefix);
      return derivation;
    });
  }

  Export plan(aio::Context& context) const {
    const std::string name = to_utf8(destination_.filename());
    if (options_.layout == Layout::native) return plan_native(context, origins_.front(), name);
    if (options_.layout == Layout::pretrained) {
      std::string stem;
      Derivation weights = combine(context, [&](const Origin& origin) {
        Model model = find_model(context, origin, options_, unknown());
        stem = model.stem;
        return std::move(model.derivation);
      });
      return plan_pretrained(context, {std::move(weights), stem}, options_);
    }
    if (!names_one_file(destination_))
      return plan_torch_file(context, whole_state(context), name, options_.skip_unknown);
    ExportOptions output = options_.output;
    const auto open_one = [&](const Origin& origin) {
      Derivation derivation = derive_consolidated(context, origin, unknown());
      open_containers(output.only, derivation);
      return derivation;
    };
    Derivation all = combine(context, open_one, output.only);
    return plan_export(checkpoint::derived_set(context, std::move(all)), name, output);
  }

  ExportResult save() {
    checkpoint::Save save(destination_,
                          {.io = options_.output.io, .overwrite = options_.output.overwrite});
    aio::Context& context = save.context();
    context.keep_buffers_and_threads();
    check_not_named_as_file(context, save.directory());
    find_all(context);
    check_nothing_hidden(context, save.directory());
    const Contents contents = checkpoint::contents_of(context, whole_state(context));
    check_sources_outlast_save(context, save.directory());
    const SaveResult saved = save.run(contents);
    return {saved.tensor_count, saved.file_count, saved.content_bytes, saved.statistics};
  }

  const std::vector<aio::Path>& sources_;
  const aio::Path& destination_;
  const ConvertOptions& options_;
  const AverageOptions& average_;
  std::vector<Origin> origins_;
  std::vector<double> weights_;
};

} // namespace
} // namespace interop

DType cast_dtype(std::string_view name) {
  constexpr std::string_view module = "torch.";
  const std::string_view own = name.substr(name.starts_with(module) ? module.size() : 0);
  if (own == "bf16" || own == "BF16" || own == "bfloat16") return DType::bf16;
  if (own == "f16" || own == "F16" || own == "fp16" || own == "float16") return DType::f16;
  if (own == "f32" || own == "F32" || own == "fp32" || own == "float32") return DType::f32;
  refuse("the dtype must be bf16, f16 or f32, not {}", quote(name));
}

ExportResult convert(const std::filesystem::path& source, const std::filesystem::path& destination,
                     const ConvertOptions& options) {
  interop::check_conversion(destination, options, false);
  return interop::Converter({source}, destination, {options}).run();
}

ExportResult average(const std::vector<std::filesystem::path>& sources,
                     const std::filesystem::path& destination, const AverageOptions& options) {
  constexpr std::uint64_t most_sources = 1024;
  interop::check_conversion(destination, options.conversion, true);
  if (options.last > 0 && sources.size() != 1)
    refuse("the last steps are those of one run, but {} were given",
           counted(sources.size(), "source"));
  if (options.last == 0 && sources.size() < 2)
    refuse("an average needs two sources or more, or a run and a number of its last steps");
  check_limit("the number of sources", std::max<std::uint64_t>(sources.size(), options.last),
              most_sources);
  return interop::Converter(sources, destination, options).run();
}

} // namespace dscheckpoint
