#include "app/command.hpp"
#include "app/convert_options.hpp"

namespace dscheckpoint::cli {
namespace {

constexpr const char* average_details = R"(
Each floating-point tensor becomes the mean over all sources. Other tensors and values
come from the last source. SRC and DEST are as for convert.

Examples:
  dscheckpoint average a.safetensors b.safetensors soup.safetensors --weights 3,1
  dscheckpoint average runs/gpt2 mean.pt --last 5 --only model
  dscheckpoint average out/ release/ --last 3 --pretrained
)";

std::vector<double> parse_weights(std::string_view list) {
  std::vector<double> weights;
  for (std::size_t start = 0; start <= list.size();) {
    const std::string_view digits = list.substr(start, list.find(',', start) - start);
    const auto parsed = parse_real(digits, weights.emplace_back());
    if (parsed.ec != std::errc() || parsed.ptr != digits.data() + digits.size()) {
      refuse("{} is not a number; give the weights as in 1,2,0.5", quote(digits));
    }
    start += digits.size() + 1;
  }
  return weights;
}

class Average final : public Command {
public:
  void declare(Syntax& syntax) override {
    syntax.operand_list("SRC... DEST", 2, Syntax::any_number);
    syntax.details = average_details;
    syntax.count("--last", "Average the last N steps of the run SRC", last_);
    syntax.value("--weights", "LIST", "A weight for each source, or step, the oldest first",
                 [this](const std::string& list) { options_.weights = parse_weights(list); });
    declare_convert_options(syntax, options_.conversion);
  }

  void run(const std::vector<std::string>& operands, const IoOptions& io, Report& report) override {
    report.field("destination", operands.back());
    options_.conversion.output.io = io;
    options_.last = last_;
    const ExportResult result =
        average(expand_paths(std::span(operands).first(operands.size() - 1)),
                from_utf8(operands.back()), options_);
    report_conversion("averaged", result, operands.back(), report);
  }

private:
  AverageOptions options_;
  unsigned last_ = 0;
};

} // namespace

std::unique_ptr<Command> average_command() { return std::make_unique<Average>(); }

} // namespace dscheckpoint::cli
