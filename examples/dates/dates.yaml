# The tutorial's task, for lm-evaluation-harness. `lfc eval --data .` finds its records in ./dates.
task: dates
dataset_path: dates
test_split: test
output_type: generate_until
doc_to_text: instruction
doc_to_target: output
generation_kwargs: {until: ["\n"], max_gen_toks: 48, do_sample: false}
filter_list:
  - name: first-date
    filter:
      - {function: regex, regex_pattern: "(\\d{4}-\\d{2}-\\d{2})"}
      - {function: take_first}
metric_list:
  - {metric: exact_match, aggregation: mean, higher_is_better: true}
