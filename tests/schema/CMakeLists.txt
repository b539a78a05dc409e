mplan_test(hugging_face_test SOURCES hugging_face_test.cc PRIVATE mplan_hugging_face)
mplan_test(schema_test
  SOURCES fp8_scale_test.cc kernel_support_test.cc op_check_test.cc op_work_test.cc plan_file_test.cc seen_keys_test.cc
  PRIVATE mplan_test_plans)
